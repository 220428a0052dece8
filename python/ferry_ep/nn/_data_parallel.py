"""Lets `DistributedDataParallel` and `fully_shard` handle the shared parameters, and leave the experts alone.

Both take every parameter for a copy of the other ranks', and have no public way to exclude a submodule.
This file and `_copies` hold all of Ferry's use of their private interfaces.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.distributed import _composable_state
from torch.distributed._composable.contract import REGISTRY_KEY
from torch.distributed.algorithms.model_averaging import utils as model_averaging
from torch.nn.parallel import DistributedDataParallel

from . import _copies, _gradient_hooks, _groups, _layers
from ._sharding import Sharding

if TYPE_CHECKING:
    from ._experts import Experts


def _holds_same_experts(group: dist.ProcessGroup, sharding: Sharding) -> bool:
    """Whether `group` runs across the replicas only, with no other rank of this exchange."""
    own = sharding.group
    return own is not None and len(set(_groups.ranks_of(group)) & set(_groups.ranks_of(own))) == 1


def _average_like_wrapper(
    layer: "Experts", group: dist.ProcessGroup, scale: Callable[[], float] | None = None
) -> dist.ProcessGroup | None:
    """Makes the backward pass average the layer's gradients as a wrapper over `group` does the others'.

    Returns the ranks that hold the same experts, if there are others.
    """
    across_replicas = _holds_same_experts(group, layer._sharding)
    replicas = group if across_replicas else _groups.replicas_within(group, layer._sharding)
    layer._averaging = _gradient_hooks.Averaging(not across_replicas, replicas, scale)
    _gradient_hooks.prepare(layer, layer._sharding, layer._averaging)
    return replicas


def exempt_from_ddp(wrapper: DistributedDataParallel, model: torch.nn.Module) -> None:
    """Called when `wrapper` stores `model`. It has its group by then, and has sent nothing."""
    group = wrapper.process_group
    owners = _layers.owners(model.parameters())
    exempt = {
        parameter: layer
        for parameter, layer in owners.items()
        if not _holds_same_experts(group, layer._sharding)
    }
    others = [parameter for parameter in wrapper._module_parameters if parameter not in exempt]
    if exempt and not any(parameter.requires_grad for parameter in others):
        raise ValueError(
            "module trains only its experts, which leaves DistributedDataParallel nothing to do; use the "
            "module itself, and call ferry_ep.nn.average_gradients before each step"
        )
    wrapper._module_parameters = others
    if divided := [layer._sharding for layer in owners.values() if layer._sharding.size > 1]:
        check = _copies.DriftCheck(divided[0], _holds_same_experts(group, divided[0]))
        vars(wrapper)["_ferry_drift_check"] = check
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in exempt:
            # DDP looks up a direct parameter of `model` under both names.
            wrapper.parameters_to_ignore.update([name, f".{name}"])
    for shard, layer in exempt.items():
        if (replicas := _average_like_wrapper(layer, group)) is not None:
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
    # Use the innermost enclosing module that has parameters of its own, or else any other module.
    around.sort(key=lambda module: len(list(module.modules())))
    found = (each for module in [*around, *around[-1].modules()] for each in _parameter_groups(module))
    if (nearest := next(found, None)) is None:
        _average_like_wrapper(layer, _groups.resolve(None))
    else:
        group = _groups.resolve(nearest.mesh_info.mesh)
        _average_like_wrapper(layer, group, functools.partial(_scale, weakref.ref(nearest), group.size()))
        if layer._sharding.size > 1 and _holds_same_experts(group, layer._sharding):
            _copies.check_under_fully_shard(around[-1], layer._sharding, group)
    return True


def _scale(parameter_group: Callable[[], Any], ranks: int) -> float:
    """FSDP's gradients as a multiple of the mean. `set_gradient_divide_factor` can change it at any time."""
    names = ("gradient_divide_factor", "reduce_scatter_divide_factor")  # The second is older torch's.
    factors = (getattr(parameter_group(), name, None) for name in names)
    return ranks / next(filter(None, factors), ranks)


def _parameter_groups(module: Any) -> list[Any]:
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def guard_model_averagers() -> None:
    """Torch's model averagers all call this function."""
    average = model_averaging.average_parameters

    @functools.wraps(average)
    def average_parameters(params: Iterable[torch.nn.Parameter], process_group: Any) -> None:
        parameters = list(params)
        group: Any = dist.group.WORLD if process_group is None else process_group
        for layer in _layers.owners(parameters).values() if isinstance(group, dist.ProcessGroup) else ():
            if layer._sharding.size > 1 and not _holds_same_experts(group, layer._sharding):
                raise ValueError(
                    f"averaging parameters over the ranks {list(_groups.ranks_of(group))} would mix "
                    "different experts; leave out the parameters of the Experts, or pass a group of ranks "
                    "that hold the same experts"
                )
        average(iter(parameters), process_group)

    model_averaging.average_parameters = average_parameters
