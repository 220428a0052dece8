"""Lets `DistributedDataParallel` and `fully_shard` handle the shared parameters, and leave the experts alone.

Both take every parameter for a copy of the other ranks', and have no public way for a submodule to object.
This file holds all of Ferry's use of their private ones.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.distributed import _composable_state
from torch.distributed._composable.contract import REGISTRY_KEY
from torch.nn.parallel import DistributedDataParallel

from . import _gradient_hooks, _groups, _layers
from ._sharding import Sharding

if TYPE_CHECKING:
    from ._experts import Experts


def _holds_same_experts(group: dist.ProcessGroup, sharding: Sharding) -> bool:
    """Whether `group` runs across the replicas only, with no other rank of this exchange."""
    own = sharding.group
    return own is not None and len(set(_groups.ranks_of(group)) & set(_groups.ranks_of(own))) == 1


def _follow(layer: "Experts", group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """Makes the backward pass average the layer's gradients as a wrapper over `group` does the others'.

    Returns the ranks that hold the same experts, if there are others.
    """
    across_replicas = _holds_same_experts(group, layer._sharding)
    replicas = group if across_replicas else _groups.replicas_within(group, layer._sharding)
    layer._averaging = _gradient_hooks.Averaging(not across_replicas, replicas)
    _gradient_hooks.prepare(layer, layer._sharding, layer._averaging)
    return replicas


def exempt_from_ddp(wrapper: DistributedDataParallel, model: torch.nn.Module) -> None:
    """For the moment when `wrapper` stores `model`: it has its group by then, and has sent nothing."""
    group = wrapper.process_group
    exempt = {
        parameter: layer
        for parameter, layer in _layers.owners(model.parameters()).items()
        if not _holds_same_experts(group, layer._sharding)
    }
    others = [parameter for parameter in wrapper._module_parameters if parameter not in exempt]
    if exempt and not any(parameter.requires_grad for parameter in others):
        raise ValueError(
            "module trains only its experts, which leaves DistributedDataParallel nothing to do; use the "
            "module itself, and call ferry_ep.nn.average_gradients before each step"
        )
    wrapper._module_parameters = others
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in exempt:
            # It looks up a parameter of `model` itself under both.
            wrapper.parameters_to_ignore.update([name, f".{name}"])
    for shard, layer in exempt.items():
        if (replicas := _follow(layer, group)) is not None:
            dist.broadcast(shard.detach(), dist.get_global_rank(replicas, 0), replicas)


def exempt_from_fully_shard(kind: type["Experts"]) -> None:
    """`fully_shard` skips a module whose registry says that it is replicated. It does not name its mesh, so
    the layer notes that it was asked, and `follow_fully_shard` looks for the mesh at the next forward pass.
    """

    def registry(layer: "Experts") -> dict[str, None]:
        layer._seen_by_wrapper = True
        return {"replicate": None}

    setattr(kind, REGISTRY_KEY, property(registry))


@_disable_dynamo
def follow_fully_shard(layer: "Experts") -> bool:
    """Returns whether `layer` is inside a module that `fully_shard` manages."""
    around = [
        module
        for module in list(_composable_state._module_state_mapping)
        if hasattr(module, "_get_fsdp_state") and layer in _layers.within(module)
    ]
    if not around:
        return False
    # The innermost that has parameters of its own, or else any module beside the layer.
    around.sort(key=lambda module: len(list(module.modules())))
    meshes = (mesh for module in [*around, *around[-1].modules()] for mesh in _meshes(module))
    _follow(layer, _groups.resolve(next(meshes, None)))
    return True


def _meshes(module: Any) -> list[Any]:
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group.mesh_info.mesh for group in groups if group is not None]
