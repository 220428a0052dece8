"""LoRA from `peft` on the experts.

`peft` sizes an adapter by the parameter that it finds, which holds only this rank's experts. Here the adapter
covers all of them instead, and a rank applies its part. So it is a shared parameter like any other: it
starts, is averaged and is saved as for the unsharded model.
"""

import functools
from typing import Any

import torch

from . import _layers


def is_adapter(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "ParamWrapper" and type(module).__module__.startswith("peft.")


def cover_all_experts(wrapper: Any, wrapped: torch.nn.Module) -> None:
    """`wrapped` is what `wrapper` adapts: a layer, or the wrapper of another of its parameters."""
    while hasattr(wrapped, "base_layer"):
        wrapped = wrapped.get_submodule("base_layer")
    if wrapped in _layers.LIVE_LAYERS:
        wrapper.__class__ = _for_shards(wrapper.__class__)


@functools.cache
def _for_shards(base: Any) -> type:
    class ParamWrapper(base):  # type: ignore[misc]
        def _get_in_out_features(self, module: torch.nn.Module) -> Any:
            features = super()._get_in_out_features(module)
            self.num_experts = self.get_base_layer()._sharding.num_experts
            if self.get_param().dim() != 3:
                raise ValueError(
                    f"target_parameters names the experts' {self.parameter_name}, which is no stack of "
                    "matrices; leave it out"
                )
            return features

        def _own(self, whole: torch.Tensor) -> torch.Tensor:
            local = self.get_base_layer()._sharding.local
            return whole[local.start : local.stop]

        def get_delta_factors(self, adapter_name: str) -> tuple[torch.Tensor, torch.Tensor, float]:
            left, right, scale = super().get_delta_factors(adapter_name)
            return self._own(left), self._own(right), scale

        def get_delta_weight(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            return self._own(super().get_delta_weight(*args, **kwargs))

    return ParamWrapper
