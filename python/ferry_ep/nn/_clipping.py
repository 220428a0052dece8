"""Clipping by the norm of all gradients, however they are sharded."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from . import _layers
from ._expert_gradient import norm_of_shard, norms_over_ranks


@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Collective: scales the gradients as torch's `clip_grad_norm_` would those of the unsharded model.

    It takes any mix of `Experts`, DTensors on different meshes, and shared parameters whose gradients are
    averaged already. Returns the norm before clipping, in FP32, and does not wait on the host.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; pass the torch.nn.Module, not its parameters")
    for name, value in (("max_norm", max_norm), ("norm_type", norm_type)):
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f'{name} is {value!r}; pass a number above 0, or float("inf")')

    owners = _layers.owners(model.parameters())
    shards: dict[tuple[dist.ProcessGroup, ...], list[torch.Tensor]] = {}  # By the groups that divide them.
    for name, parameter in model.named_parameters():
        gradient, groups = parameter.grad, []
        if gradient is None:
            continue
        if isinstance(gradient, DTensor):
            mesh, placements = gradient.device_mesh, gradient.placements
            if any(placement.is_partial() for placement in placements):
                raise ValueError(f"the gradient of model.{name} has placements {placements}; reduce it first")
            divided = [index for index, placement in enumerate(placements) if not placement.is_replicate()]
            groups = [mesh.get_group(index) for index in divided if mesh.size(index) > 1]
            gradient = gradient.to_local()
        elif parameter in owners and owners[parameter]._sharding.size > 1:
            groups = [owners[parameter]._sharding.required_group("clip_grad_norm_")]
        shards.setdefault(tuple(groups), []).append(gradient.detach())
    if not shards:
        return torch.zeros(())

    norms = [_norm(gradients, norm_type, dividing) for dividing, gradients in shards.items()]
    total = norm_of_shard(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradients in shards.values():
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))
    return total


def _norm(shards: list[torch.Tensor], order: float, groups: tuple[dist.ProcessGroup, ...]) -> torch.Tensor:
    dense = (shard.coalesce().values() if shard.is_sparse else shard for shard in shards)
    parts = [norm_of_shard(each, order, torch.promote_types(each.dtype, torch.float32)) for each in dense]
    norm = norm_of_shard(torch.stack([part.to(parts[0].device) for part in parts]), order).float()
    for group in groups:
        # FSDP may keep the gradients in host memory, which NCCL does not take.
        norm = norms_over_ranks(norm.cuda() if dist.get_backend(group) == "nccl" else norm, order, group)
    return norm
