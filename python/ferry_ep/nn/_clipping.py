"""Makes gradient clipping, Ferry's and torch's, and `GradScaler` decide alike on all ranks.

They look at every gradient and then change the step of every parameter. If each rank saw only its own
experts, the ranks' copies of the shared parameters would drift apart.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from . import _layers
from ._sharding import Sharding


class _Intercepted(torch.Tensor):
    """A plain tensor, with plain results, to all functions but those in `_HANDLERS`."""

    sharding: Sharding

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _HANDLERS.get(func, func)(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


class ExpertGradient(_Intercepted):
    """The `.grad` of a parameter that holds this rank's experts."""

    @classmethod
    def of(cls, gradient: torch.Tensor, sharding: Sharding) -> "ExpertGradient":
        marked = gradient.as_subclass(cls)
        marked.sharding = sharding
        return marked


class _ShardNorm(_Intercepted):
    """The norm of an `ExpertGradient`. Torch's total norm stacks them, and then they cover all ranks."""

    order: float


def _norm_of_shard(shard: torch.Tensor, order: float, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Unlike torch, it gives an empty tensor an infinity norm: a rank may hold no experts."""
    norm: torch.Tensor = torch.linalg.vector_norm(
        shard if shard.numel() else shard.new_zeros(1), order, dtype=dtype
    )
    return norm


def _norms_over_ranks(norms: torch.Tensor, order: float, group: dist.ProcessGroup) -> torch.Tensor:
    """Collective: from the norms of this rank's shards, those of the whole tensors."""
    # A sum, as gloo has that for every device, and it passes on a NaN, which its maximum may lose.
    table = norms.new_zeros(
        (group.size(), *norms.shape), dtype=torch.promote_types(norms.dtype, torch.float32)
    )
    table[group.rank()] = norms
    dist.all_reduce(table, group=group)
    whole: torch.Tensor = torch.linalg.vector_norm(table, order, dim=0)
    return whole.to(norms.dtype)


def _vector_norm(x: torch.Tensor, ord: float = 2, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs.keys() - {"dtype"} or not isinstance(x, ExpertGradient):
        return torch.linalg.vector_norm(x, ord, *args, **kwargs)
    norm = _norm_of_shard(x, ord, **kwargs).as_subclass(_ShardNorm)
    norm.sharding, norm.order = x.sharding, ord
    return norm


def _foreach_norm(tensors: Iterable[torch.Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    return [_vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    moved = tensor.to(*args, **kwargs)
    if isinstance(tensor, _ShardNorm) and moved is not tensor:
        moved = moved.as_subclass(_ShardNorm)
        vars(moved).update(vars(tensor))
    return moved


def _stack(tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    entries = list(tensors)
    positions: dict[tuple[Sharding, float], list[int]] = {}
    for index, entry in enumerate(entries):
        if isinstance(entry, _ShardNorm):
            positions.setdefault((entry.sharding, entry.order), []).append(index)
    for (sharding, order), indices in positions.items():
        norms = torch.stack([entries[index] for index in indices]).to(sharding.device)
        wholes = _norms_over_ranks(norms, order, sharding.required_group("a total gradient norm"))
        for index, whole in zip(indices, wholes, strict=True):
            entries[index] = whole.to(entries[index].device)
    if positions:  # Under `fully_shard`, the norms of the shared parameters are DTensors.
        entries = [entry.full_tensor() if isinstance(entry, DTensor) else entry for entry in entries]
    return torch.stack(entries, *args, **kwargs)


def _check_and_unscale(gradients: Sequence[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    for distributed in (False, True):
        if alike := [each for each in gradients if isinstance(each, DTensor) == distributed]:
            torch._amp_foreach_non_finite_check_and_unscale_(alike, found, factor)
    for sharding in dict.fromkeys(each.sharding for each in gradients if isinstance(each, ExpertGradient)):
        dist.all_reduce(found, dist.ReduceOp.MAX, sharding.required_group("GradScaler"))


_HANDLERS: Final[dict[Any, Callable[..., Any]]] = {
    torch.linalg.vector_norm: _vector_norm,
    torch._foreach_norm: _foreach_norm,
    torch.Tensor.to: _to,
    torch.stack: _stack,
    torch._amp_foreach_non_finite_check_and_unscale_: _check_and_unscale,
}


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
    total = _norm_of_shard(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradients in shards.values():
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))
    return total


def _norm(shards: list[torch.Tensor], order: float, groups: tuple[dist.ProcessGroup, ...]) -> torch.Tensor:
    dense = (shard.coalesce().values() if shard.is_sparse else shard for shard in shards)
    parts = [_norm_of_shard(each, order, torch.promote_types(each.dtype, torch.float32)) for each in dense]
    norm = _norm_of_shard(torch.stack([part.to(parts[0].device) for part in parts]), order).float()
    for group in groups:
        # FSDP may keep the gradients in host memory, which NCCL does not take.
        norm = _norms_over_ranks(norm.cuda() if dist.get_backend(group) == "nccl" else norm, order, group)
    return norm
