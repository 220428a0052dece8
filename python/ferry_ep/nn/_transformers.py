"""Shards the experts of a Hugging Face model. It knows them by their attributes, so it imports nothing."""

from typing import Any, Final

import torch

from .. import _checks
from .._exchange import Exchange
from ._experts import Experts
from ._linear import Linear

# What transformers' `use_experts_implementation` gives a module whose experts are stacked matrices.
_INTERFACE: Final = ("config", "has_gate", "has_bias", "is_transposed", "_apply_gate")
_TOPK_NAMES: Final = ("num_experts_per_tok", "top_k_experts")


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class _Sharded(Experts):
    """Takes over this rank's part of the original's parameters, under their names."""

    def __init__(self, exchange: Exchange, original: Any) -> None:
        torch.nn.Module.__init__(self)
        self._join(exchange)
        self.training = original.training
        self._projections, self._is_transposed = _projections(original), original.is_transposed
        self._activation = original._apply_gate if original.has_gate else original.act_fn
        local = exchange.local_experts
        for name, whole in list(original.named_parameters()):
            part = whole.detach()[local.start : local.stop].to(exchange._device, copy=True)
            self.register_parameter(name, torch.nn.Parameter(part, whole.requires_grad))
            # The activation keeps the original alive, which must not keep the other ranks' experts.
            delattr(original, name)

    def _compute(self, rows: torch.Tensor, linear: Linear) -> torch.Tensor:
        def project(rows: torch.Tensor, name: str) -> torch.Tensor:
            matrices, biases = getattr(self, name), getattr(self, f"{name}_bias", None)
            return linear(rows, matrices if self._is_transposed else matrices.mT, biases)

        up, down = self._projections
        return project(self._activation(project(rows, up)), down)


def _check(name: str, module: Any) -> None:
    expected = set(_projections(module))
    expected |= {f"{each}_bias" for each in expected if module.has_bias}
    held = dict(module.named_parameters()) | dict(module.named_buffers())
    if held.keys() != expected:
        raise ValueError(
            f"model.{name} holds {sorted(held)}; pass a model whose experts hold only {sorted(expected)}"
        )
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"model.{name} has a norm after each expert; pass a model without one")
    for key, tensor in held.items():
        if type(tensor) is not torch.nn.Parameter or tensor.dtype not in _checks.SUMMABLE or tensor.is_meta:
            raise ValueError(
                f"model.{name}.{key} is a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}; load "
                "the model in bfloat16, float16 or float32, without quantising, offloading or sharding it"
            )


def _sizes(name: str, module: Any) -> tuple[int, int, int]:
    """The experts, hidden size and top-k."""
    values = (getattr(module.config, key, None) for key in _TOPK_NAMES)
    topk = next((value for value in values if isinstance(value, int)), None)
    if topk is None:
        raise ValueError(f"the config of model.{name} gives no top-k; set its num_experts_per_tok")
    matrices = module.down_proj
    return len(matrices), matrices.shape[2 if module.is_transposed else 1], topk


def _find(model: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    if any(isinstance(module, Experts) for module in model.modules()):
        raise ValueError(f"model is a {type(model).__name__} that is sharded already; use it as it is")
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and all(hasattr(module, attribute) for attribute in _INTERFACE)
    }
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__}, which has no experts that Ferry can shard; pass an "
            "unquantised MoE model of transformers 5 that takes experts_implementation, such as Mixtral"
        )
    for name, module in found.items():
        _check(name, module)
    return found


def shard_experts(
    model: torch.nn.Module,
    group: Any = None,
    max_tokens: int = 4096,
    device: str | torch.device | None = None,
    **options: Any,
) -> Exchange:
    """Collective: replaces the experts of a `transformers` model by `Experts` that hold this rank's share.

    Returns the exchange that the layers share, for the caller to close.

    Args:
        model: With the same weights on all ranks. A rejected model is left unchanged.
        group: As for `Exchange`, like `max_tokens` and the `options`.
        device: Where the model moves once it is sharded. By default it stays where it is.
    """
    found = _find(model)
    sizes = {_sizes(name, module) for name, module in found.items()}
    if len(sizes) > 1:
        raise ValueError(
            f"model has layers with (experts, hidden, top-k) of {sorted(sizes)}; shard each part by itself"
        )
    homes = {module.down_proj.device for module in found.values()}
    if device is None and len(homes) > 1:
        raise ValueError(f"device is None, but the experts are on {sorted(map(str, homes))}; pass one device")
    exchange = Exchange(group, *sizes.pop(), max_tokens, homes.pop() if device is None else device, **options)
    sharded: dict[torch.nn.Module, Experts] = {}
    for name, module in found.items():
        if module not in sharded:
            sharded[module] = _Sharded(exchange, module)
        model.set_submodule(name, sharded[module])
    if device is not None:
        model.to(exchange._device)
    return exchange
