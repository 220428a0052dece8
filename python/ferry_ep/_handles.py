"""Tensors that stand for Python objects, as only tensors can pass through a compiled graph.

Those that stand for calls come from `Launcher.wrap`, which keeps a supply: see python/native/handles.hpp.
"""

from types import CellType
from typing import Any, Final

import torch

from ._errors import Error

_CPU: Final = torch.device("cpu")


def blank() -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device=_CPU)


def make_empty(count: int) -> list[tuple[torch.Tensor, CellType]]:
    """Handles, each with the cell for its value. The storage holds that, so it lives as long as any alias."""
    # A compiled backward pass saves handles, which it cannot do with inference tensors.
    with torch.inference_mode(False):
        batch = [(blank(), CellType()) for _ in range(count)]
    for handle, cell in batch:
        handle.untyped_storage().ferry_cell = cell  # type: ignore[attr-defined]
    return batch


def wrap(value: object) -> torch.Tensor:
    [(handle, cell)] = make_empty(1)
    cell.cell_contents = value
    return handle


def unwrap(handle: torch.Tensor) -> Any:
    try:
        return handle.untyped_storage().ferry_cell.cell_contents  # type: ignore[attr-defined]
    except AttributeError:
        raise Error(
            "a route or a pending call was copied, perhaps by a hook that offloads saved tensors; "
            "pass the original, and leave CPU tensors of one byte where they are"
        ) from None
