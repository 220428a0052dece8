"""Notices when another library wraps a model that holds experts, and adapts the wrapper."""

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from . import _copies, _data_parallel, _export, _layers, _optimisers


@functools.cache
def _for_shards(base: Any) -> type:
    """LoRA from `peft` sizes an adapter by the parameter that it finds, which holds only this rank's experts.

    This adapter covers all of them instead, and a rank applies its part. So it is a shared parameter like any
    other: it starts, is averaged and is saved as for the unsharded model.
    """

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


def _on_new_child(parent: Any, name: str, child: torch.nn.Module | None) -> None:
    """Torch calls it whenever any module is given a submodule."""
    if child is None or not _layers.LIVE_LAYERS:
        return
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _data_parallel.exempt_from_ddp(parent, child)
        if _layers.within(child):
            _export.extend_savers()
    elif name == "_fsdp_wrapped_module" and _layers.within(child):
        raise ValueError(
            "module holds sharded experts, which FullyShardedDataParallel would train and save wrongly; "
            "build the model again, and pass it to torch.distributed.fsdp.fully_shard"
        )
    elif name == "base_layer" and type(parent).__name__ == "ParamWrapper":
        while hasattr(child, "base_layer"):  # It is the adapter of another of the layer's parameters.
            child = child.get_submodule("base_layer")
        if child in _layers.LIVE_LAYERS and type(parent).__module__.startswith("peft."):
            parent.__class__ = _for_shards(parent.__class__)
    elif _export.is_pretrained_model(parent) and _layers.within(child):
        # A partial, so that a deep copy of the model saves itself.
        parent.save_pretrained = functools.partial(_export.save_pretrained, parent)
        _export.extend_savers()


def adapt_wrappers(model: torch.nn.Module) -> None:
    """Adapts the wrappers that were there before the experts were sharded."""
    for parent in model.modules():
        for name, child in parent.named_children():
            _on_new_child(parent, name, child)


@functools.cache
def install() -> None:
    """Runs when the first layer is made, so that importing Ferry changes nothing in torch."""
    _optimisers.install()
    _copies.patch_ddp()
    _data_parallel.guard_model_averagers()
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)
