"""Notices when another library wraps a model that holds experts, and adapts the wrapper."""

import functools

import torch
from torch.nn.parallel import DistributedDataParallel

from . import _data_parallel, _drift, _export, _layers, _lora, _optimisers


def _on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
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
    elif name == "base_layer" and _lora.is_adapter(parent):
        _lora.cover_all_experts(parent, child)
    elif _export.is_pretrained_model(parent) and _layers.within(child):
        _export.extend_save_pretrained(parent)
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
    _drift.install()
    _data_parallel.guard_model_averagers()
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)
