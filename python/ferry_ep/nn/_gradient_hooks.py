"""What happens to an expert parameter's gradient as the backward pass accumulates it.

The backward pass sums an expert's gradient over the tokens of all ranks. Where the shared parameters get the
mean over the ranks, the experts need it too. Each new contribution is divided as it arrives, and never the
accumulated gradient, so it makes no difference how often the gradients are averaged.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from ._clipping import ExpertGradient
from ._sharding import Sharding


@dataclass(frozen=True)
class Averaging:
    """How a layer's gradients are averaged under a wrapper that averages in the backward pass."""

    over_exchange: bool = False
    replicas: dist.ProcessGroup | None = None
    scale: Callable[[], float] | None = None
    """Gives the factor on the mean, if the wrapper can divide by something other than its number of ranks."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Averaging":
        return self


class _Hooks:
    def __init__(self, sharding: Sharding) -> None:
        self.sharding, self.divides, self.averaging = sharding, False, Averaging()

    def divide(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        scale = self.averaging.scale
        divisor = (self.sharding.size if self.divides else 1) / (scale() if scale else 1)
        return gradient / divisor if divisor != 1 and gradient is not None else None

    def after_accumulation(self, parameter: torch.Tensor) -> None:
        if (replicas := self.averaging.replicas) is not None and parameter.grad is not None:
            dist.all_reduce(parameter.grad.div_(replicas.size()), group=replicas)
        self.mark(parameter)

    def mark(self, parameter: torch.Tensor) -> None:
        if type(parameter.grad) is torch.Tensor and self.sharding.size > 1:
            parameter.grad = ExpertGradient.of(parameter.grad, self.sharding)


# This is not an attribute of the parameter, because a copy would have the attribute but not the hooks.
_INSTALLED: Final = WeakIdKeyDictionary()


def _install(parameter: torch.Tensor, sharding: Sharding) -> _Hooks:
    """Registers the hooks once for each parameter, even a frozen one."""
    hooks: _Hooks | None = _INSTALLED.get(parameter)
    if hooks is None:
        hooks = _INSTALLED[parameter] = _Hooks(sharding)
        if not parameter.is_inference():
            trains = parameter.requires_grad
            parameter.requires_grad_(True)
            parameter.register_hook(hooks.divide)
            parameter.register_post_accumulate_grad_hook(hooks.after_accumulation)
            parameter.requires_grad_(trains)
    return hooks


def refuse_swapping(layer: torch.nn.Module) -> None:
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    if swaps and any(parameter in _INSTALLED for parameter in layer.parameters()):
        raise ValueError(
            "set_swap_module_params_on_conversion(True) would drop the hooks that average the experts' "
            "gradients; turn it off, or convert and load the model before it is wrapped or run"
        )


def take_mean(parameter: torch.Tensor, sharding: Sharding) -> None:
    """Divides the gradient so far, and all that is added later, by the number of ranks of the exchange."""
    hooks = _install(parameter, sharding)
    if not hooks.divides and sharding.size > 1:
        hooks.divides = True
        if parameter.grad is not None:
            parameter.grad.div_(sharding.size)
    hooks.mark(parameter)


def prepare(layer: torch.nn.Module, sharding: Sharding, averaging: Averaging | None) -> None:
    for parameter in layer.parameters():
        if not isinstance(parameter, torch.nn.Parameter):  # A functional call has replaced it.
            continue
        hooks = _install(parameter, sharding)
        if averaging is not None:
            hooks.averaging = averaging
            if averaging.over_exchange:
                take_mean(parameter, sharding)
