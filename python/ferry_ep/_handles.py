"""Tensors that stand for Python objects, as only tensors can pass through a compiled graph."""

from typing import Any, Final

import torch

from ._errors import Error

_CPU: Final = torch.device("cpu")


def blank() -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device=_CPU)


def wrap(value: object) -> torch.Tensor:
    """The storage holds `value`, which so lives as long as any alias of the tensor."""
    handle = blank()
    handle.untyped_storage().ferry_value = value  # type: ignore[attr-defined]
    return handle


def unwrap(handle: torch.Tensor) -> Any:
    try:
        return handle.untyped_storage().ferry_value  # type: ignore[attr-defined]
    except AttributeError:
        raise Error(
            "a route or a pending call was copied, perhaps by a hook that offloads saved tensors; "
            "pass the original, and leave CPU tensors of one byte where they are"
        ) from None
