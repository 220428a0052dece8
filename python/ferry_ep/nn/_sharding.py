"""Which experts a rank holds, and the conversions between its shard, a DTensor and the whole tensor.

Parameters are plain shards. They share an optimiser with the model's other parameters, and torch's foreach
and fused kernels take no list that mixes DTensors with plain tensors. State dicts hold DTensors.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# Imported now, as `torch.load` accepts a DTensor only once its module is.
from torch.distributed.tensor import DTensor, Shard

from .._exchange import Exchange
from .._ownership import experts_per_rank, local_experts


class Sharding:
    """Shards tensors whose first dimension is the experts. An exchange divides them as `Shard(0)` does."""

    def __init__(self, exchange: Exchange) -> None:
        self.local, self.num_experts = exchange.local_experts, exchange._num_experts
        self.rank, self.size = exchange.backend.rank, exchange.backend.ranks
        self.device, self.timeout = exchange._device, exchange._timeout
        self.weak_group = exchange._weak_group
        self.gathered: dict[int, torch.Tensor] | None = None
        """While a whole model is saved or loaded: what state dicts hold for the shards, by their `id`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharding":
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            "a model with ferry_ep.nn.Experts cannot be pickled, as they are connected to the other ranks; "
            "save its state_dict() with torch.distributed.checkpoint, or to a file for each rank"
        )

    @property
    def group(self) -> dist.ProcessGroup | None:
        """None if it has been destroyed, or the exchange was made with mpi4py, `max_ranks` or a ticket."""
        group = self.weak_group()
        return group if group in dist.distributed_c10d._world.pg_group_ranks else None

    def required_group(self, purpose: str) -> dist.ProcessGroup:
        if (group := self.group) is None:
            raise ValueError(
                f"{purpose} needs the experts' torch.distributed group, which is destroyed or never existed; "
                "make the exchange with such a group, and keep it. With max_ranks or after a join, first "
                "give average_gradients a new group in which each process has its rank of the exchange"
            )
        return group

    def is_shard(self, value: Any) -> bool:
        plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
        return plain and value.shape[:1] == (len(self.local),)

    def for_saving(self, shard: torch.Tensor) -> torch.Tensor:
        """The entry for `shard` in a state dict: a DTensor that shares its memory, if torch has ranks."""
        if self.gathered is not None and id(shard) in self.gathered:
            return self.gathered[id(shard)]
        if self.size == 1 or not dist.is_initialized():
            return shard.detach()
        whole = torch.empty(self.num_experts, *shard.shape[1:], device="meta")
        mesh = self._mesh((self.device if shard.is_meta else shard.device).type)
        return DTensor.from_local(shard.detach(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def _mesh(self, device_type: str) -> DeviceMesh:
        if (group := self.group) is not None and group.rank() == self.rank:
            return DeviceMesh.from_group(group, device_type)
        # A distributed checkpoint takes a plain tensor to be equal on all ranks, and keeps one. All that it
        # needs of a mesh is this rank's position, so the others get numbers that no process has.
        ranks = [dist.get_world_size() + place for place in range(self.size)]
        ranks[self.rank] = dist.get_rank()
        return DeviceMesh(device_type, ranks, _init_backend=False)

    def loaded(self, name: str, value: Any) -> Any:
        """This rank's shard of a DTensor or of a whole tensor. Anything else is returned as it is."""
        if isinstance(value, DTensor):
            if not all(placement.is_replicate() for placement in value.placements):
                self.require_own(name, _experts_held(name, value))
            value = value.to_local().detach()
        if isinstance(value, torch.Tensor) and value.shape[:1] == (self.num_experts,) != (len(self.local),):
            # A copy, since a view would keep the other ranks' experts in memory.
            return value.detach()[self.local.start : self.local.stop].clone()
        return value

    def require_own(self, name: str, held: range) -> None:
        if held != self.local:
            raise ValueError(
                f"{name} holds the experts in {held}, but this rank has those in {self.local}; load on each "
                "rank the file that it saved, or use torch.distributed.checkpoint for any number of ranks"
            )

    def gather(self, shard: torch.Tensor, destination: int) -> torch.Tensor | None:
        """Collective: the whole tensor, in host memory, on that rank of the group."""
        group = self.required_group("gathering the experts")
        device = "cpu" if "gloo" in dist.get_backend(group) else self.device
        shape = (experts_per_rank(self.num_experts, self.size), *shard.shape[1:])
        padded = shard.new_zeros(shape, device=device)
        padded[: len(shard)] = shard.detach()
        parts = padded.new_empty((self.size, *padded.shape)) if group.rank() == destination else None
        dist.gather(
            padded, None if parts is None else list(parts), dist.get_global_rank(group, destination), group
        )
        return None if parts is None else parts.flatten(0, 1)[: self.num_experts].to("cpu", copy=True)


def _experts_held(name: str, tensor: DTensor) -> range:
    """A DTensor from a file still has the mesh coordinate of the rank that saved it."""
    held, coordinate = range(len(tensor)), tensor.device_mesh.get_coordinate()
    for dimension, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if placement != Shard(0) or coordinate is None:
            raise ValueError(
                f"{name} is a DTensor with placements {tensor.placements}; pass one that is sharded only by "
                "expert, or its full_tensor()"
            )
        part = local_experts(len(held), tensor.device_mesh.size(dimension), coordinate[dimension])
        held = held[part.start : part.stop]
    return held
