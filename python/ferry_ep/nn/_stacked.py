"""Computes the experts of `transformers` that are stacks of matrices, recognised by their attributes."""

from collections.abc import Callable
from typing import Any, Final

import torch

from ._linear import Linear

# What transformers' `use_experts_implementation` gives such a module.
_INTERFACE: Final = ("config", "has_gate", "has_bias", "is_transposed", "_apply_gate")


def is_stacked(module: torch.nn.Module) -> bool:
    return all(hasattr(module, attribute) for attribute in _INTERFACE)


class Stacked:
    """The arithmetic of one such module, on rows that are grouped by expert."""

    def __init__(self, module: Any) -> None:
        self._up = "gate_up_proj" if module.has_gate else "up_proj"
        self._is_transposed = module.is_transposed
        self._activation: Callable[[torch.Tensor], torch.Tensor] = (
            module._apply_gate if module.has_gate else module.act_fn
        )
        self.parameter_names = {self._up, "down_proj"}
        self.parameter_names |= {f"{name}_bias" for name in self.parameter_names if module.has_bias}

    def __call__(self, holder: torch.nn.Module, rows: torch.Tensor, linear: Linear) -> torch.Tensor:
        """`holder` has this rank's part of the parameters."""

        def project(rows: torch.Tensor, name: str) -> torch.Tensor:
            matrices, biases = getattr(holder, name), getattr(holder, f"{name}_bias", None)
            return linear(rows, matrices if self._is_transposed else matrices.mT, biases)

        return project(self._activation(project(rows, self._up)), "down_proj")
