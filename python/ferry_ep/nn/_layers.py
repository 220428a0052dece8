"""Tracks this process's `Experts`, so that optimisers and wrappers can recognise their parameters."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

import torch

if TYPE_CHECKING:
    from ._experts import Experts

LIVE_LAYERS: Final["weakref.WeakSet[Experts]"] = weakref.WeakSet()


def modules_of(model: object) -> Iterable[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    return model.modules()


def within(model: torch.nn.Module) -> list["Experts"]:
    return [module for module in modules_of(model) if module in LIVE_LAYERS]  # type: ignore[misc]


def owners(parameters: Iterable[torch.Tensor]) -> dict[torch.Tensor, "Experts"]:
    """The layer of each of `parameters` that holds experts, in their order."""
    layers = {id(parameter): layer for layer in LIVE_LAYERS for parameter in layer.parameters()}
    return {parameter: layers[id(parameter)] for parameter in parameters if id(parameter) in layers}
