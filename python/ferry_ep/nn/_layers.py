"""The `Experts` of this process, by which optimisers and wrappers tell experts from other parameters."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

import torch

if TYPE_CHECKING:
    from ._experts import Experts

ALIVE: Final["weakref.WeakSet[Experts]"] = weakref.WeakSet()


def within(model: torch.nn.Module) -> list["Experts"]:
    return [module for module in model.modules() if module in ALIVE]  # type: ignore[misc]


def owners(parameters: Iterable[torch.Tensor]) -> dict[torch.Tensor, "Experts"]:
    """The layer of each of `parameters` that holds experts, in their order."""
    layers = {id(parameter): layer for layer in ALIVE for parameter in layer.parameters()}
    return {parameter: layers[id(parameter)] for parameter in parameters if id(parameter) in layers}
