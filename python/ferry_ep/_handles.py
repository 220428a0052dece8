"""Tensors that stand for Python objects, as only tensors can pass through a compiled graph."""

from typing import Any, Final

import torch

from ._errors import Error

_CPU: Final = torch.device("cpu")
_BATCH: Final = 32
# They are made in batches, because from cold caches the first of a batch costs as much as ten others.
_unused: Final[list[tuple[torch.Tensor, Any]]] = []


def blank() -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device=_CPU)


def wrap(value: object) -> torch.Tensor:
    """The storage holds `value`, which so lives as long as any alias of the tensor."""
    try:
        handle, storage = _unused.pop()
    except IndexError:
        # A compiled backward pass saves handles, which it cannot do with inference tensors.
        with torch.inference_mode(False):
            batch = [torch.empty(1, dtype=torch.uint8, device=_CPU) for _ in range(_BATCH)]
        (handle, storage), *others = [(each, each.untyped_storage()) for each in batch]
        _unused.extend(others)
    storage.ferry_value = value
    return handle


def unwrap(handle: torch.Tensor) -> Any:
    try:
        return handle.untyped_storage().ferry_value  # type: ignore[attr-defined]
    except AttributeError:
        raise Error(
            "a route or a pending call was copied, perhaps by a hook that offloads saved tensors; "
            "pass the original, and leave CPU tensors of one byte where they are"
        ) from None
