"""Shards the experts of a Hugging Face model. It recognises them by attributes, without transformers."""

from typing import Any, Final

import torch

from .. import _checks
from .._exchange import Exchange
from . import _integrations, _layers
from ._experts import Experts
from ._linear import Linear, Stacked, is_stacked

_TOPK_NAMES: Final = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")


class _Sharded(Experts):
    """Takes over the original's parameters, under their names, and cuts them down to this rank's experts."""

    def __init__(self, exchange: Exchange, original: Any) -> None:
        torch.nn.Module.__init__(self)
        self._attach(exchange)
        self.training = original.training
        self.is_transposed = original.is_transposed  # Read by peft.
        self._stacked = Stacked(original)
        self._weight_names = sorted(self._stacked.parameter_names)
        for name, parameter in list(original.named_parameters()):
            self._shard_in_place(name, parameter)
            self.register_parameter(name, parameter)
            # The activation keeps the original alive, and a deep copy would follow it.
            delattr(original, name)

    def _shard_in_place(self, name: str, parameter: torch.nn.Parameter) -> None:
        """In place, so that an optimiser that has the parameter already goes on training it."""
        if len(parameter) != self._sharding.num_experts:  # Tied to a layer that came first.
            return
        shard, gradient = (self._sharding.loaded(name, whole) for whole in (parameter.data, parameter.grad))
        parameter.grad = None
        # Autograd remembers the shape while an earlier graph lives, and forgets it when the type changes.
        parameter.data = torch.empty(0, dtype=torch.float64)
        parameter.data = shard.to(self._sharding.device)
        parameter.grad = None if gradient is None else gradient.to(self._sharding.device)

    def _compute(self, holder: Any, rows: torch.Tensor, linear: Linear) -> torch.Tensor:
        return self._stacked(holder, rows, linear)


def _check(name: str, module: Any) -> None:
    expected = Stacked(module).parameter_names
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
    if _layers.within(model):
        raise ValueError(f"model is a {type(model).__name__} that is sharded already; use it as it is")
    if any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("model is in DistributedDataParallel; call shard_experts first, and then wrap it")
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and is_stacked(module)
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
    devices = {module.down_proj.device for module in found.values()}
    if device is None and len(devices) > 1:
        raise ValueError(
            f"device is None, but the experts are on {sorted(map(str, devices))}; pass one device"
        )
    exchange = Exchange(
        group, *sizes.pop(), max_tokens, devices.pop() if device is None else device, **options
    )
    sharded: dict[torch.nn.Module, Experts] = {}
    for name, module in found.items():
        if module not in sharded:
            sharded[module] = _Sharded(exchange, module)
        model.set_submodule(name, sharded[module])
    _integrations.adapt_wrappers(model)
    if device is not None:
        model.to(exchange._device)
    return exchange
