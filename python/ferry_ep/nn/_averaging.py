"""Data parallelism for the shared parameters, and for the experts across replicas."""

import collections
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Final

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .. import _checks, _group
from .._errors import Error
from . import _copies, _gradient_hooks, _groups, _layers
from ._experts import Experts, experts_in

_BUCKET_BYTES: Final = 32 << 20
_BUCKETS_IN_FLIGHT: Final = 2
_ADVICE: Final = (
    f"{_copies.KEEP_EQUAL}. If they are to train separate models, pass each model's own group and "
    "find_replicas=False"
)
# The cached results of `_with_replicas`.
_GROUPS_WITH_REPLICAS: Final["weakref.WeakKeyDictionary[Experts, dist.ProcessGroup]"] = (
    weakref.WeakKeyDictionary()
)


@torch.no_grad()
def average_gradients(model: torch.nn.Module, group: Any = None, *, find_replicas: bool = True) -> None:
    """Collective: turns the gradients of each rank's loss into those of the mean of the ranks' losses.

    Call it before each step of the optimiser. Further calls between micro-batches change nothing. A missing
    gradient counts as zeros, unless it is missing on all ranks.

    Args:
        model: It holds `Experts`. It is a `ferry_ep.Error` if its other parameters differ between the ranks.
        group: A torch.distributed group or a DeviceMesh with all the ranks that train the model: those of the
            exchange, and those of its replicas. None is the default group.
        find_replicas: If `group` is only the exchange's, the first call compares weights with all other ranks
            of the job, and from then on includes those that hold the same model.
    """
    if any("_ferry_exchanges" in vars(each) for each in _layers.modules_of(model)):
        raise ValueError(
            "model has Ferry as the back end of transformers, where FSDP averages the gradients already; "
            "leave out average_gradients"
        )
    layers, group = experts_in(model), _groups.resolve(group)
    for layer in layers:
        if layer._sharding.group is None and layer._sharding.size == group.size():
            layer._sharding.weak_group = weakref.ref(group)  # See `Sharding.group`.
    replicas = {layer: _groups.replicas_within(group, layer._sharding) for layer in layers}
    if _checks.flag("find_replicas", find_replicas) and not any(replicas.values()):
        group = _with_replicas(model, layers[0], group)
        replicas = {layer: _groups.replicas_within(group, layer._sharding) for layer in layers}

    owners = _layers.owners(model.parameters())
    copies: dict[dist.ProcessGroup | None, dict[str, torch.Tensor]] = {}  # By the ranks that have them.
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor):  # FSDP averages its own.
            holders = replicas[owners[parameter]] if parameter in owners else group
            copies.setdefault(holders, {})[name] = parameter
    device = layers[0]._sharding.device
    used = {
        holders: _copies.compare(named, holders, device, _ADVICE)
        for holders, named in copies.items()
        if holders is not None and holders.size() > 1
    }
    for holders, parameters in used.items():
        _average([_gradient(parameter, sparse) for parameter, sparse in parameters], holders)
    for shard, layer in owners.items():
        _gradient_hooks.take_mean(shard, layer._sharding)


def _with_replicas(model: torch.nn.Module, first: Experts, group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Extends `group` by the ranks with the same weights. Others may hold, say, another pipeline stage."""
    world = _groups.resolve(None)
    if group.size() == world.size():
        return group
    if first not in _GROUPS_WITH_REPLICAS:
        if not _groups.timed_barrier(world, "average_gradients", first._sharding.timeout):
            raise Error(
                f"group has {group.size()} of the job's {world.size()} ranks, and some of the others did not "
                "call average_gradients; if they hold no replica of this model, pass find_replicas=False"
            )
        weights = tuple(_copies.checksums(list(model.parameters()), first._sharding.device).tolist())
        everyone = _group.adapt(world).all_gather((_groups.ranks_of(group), weights))
        models = [tuple(everyone[member][1] for member in ranks) for ranks, _ in everyone]
        _GROUPS_WITH_REPLICAS[first] = _groups.split(world, models)
    return _GROUPS_WITH_REPLICAS[first]


def _gradient(parameter: torch.Tensor, sparse: bool) -> torch.Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    parameter.grad = gradient.to_sparse(1) if sparse and not gradient.is_sparse else gradient
    return parameter.grad


def _buckets(gradients: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[torch.Tensor], int]] = {}
    for gradient in gradients:
        if gradient.is_sparse or gradient.nbytes >= _BUCKET_BYTES:
            yield [gradient]
            continue
        kind = gradient.device, gradient.dtype
        bucket, size = filling.pop(kind, ([], 0))
        bucket.append(gradient)
        if size + gradient.nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[kind] = bucket, size + gradient.nbytes
    yield from (bucket for bucket, _ in filling.values())


def _average(gradients: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    in_flight: collections.deque[tuple[Any, torch.Tensor, list[torch.Tensor]]] = collections.deque()

    def finish_oldest() -> None:
        work, flat, copied = in_flight.popleft()
        work.wait()
        if copied:
            parts = flat.split([gradient.numel() for gradient in copied])
            torch._foreach_copy_(copied, [part.view_as(to) for part, to in zip(parts, copied, strict=True)])

    for bucket in _buckets(gradients):
        in_place = len(bucket) == 1 and (bucket[0].is_sparse or bucket[0].is_contiguous())
        flat = bucket[0] if in_place else torch.cat([gradient.flatten() for gradient in bucket])
        # Divided first, so that an FP16 sum does not overflow.
        work = dist.all_reduce(flat.div_(group.size()), group=group, async_op=True)
        in_flight.append((work, flat, [] if in_place else bucket))
        if len(in_flight) > _BUCKETS_IN_FLIGHT:
            finish_oldest()
    while in_flight:
        finish_oldest()
