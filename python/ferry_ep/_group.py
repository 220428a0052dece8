"""One view of a torch.distributed group, a DeviceMesh or an mpi4py communicator, for set-up."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.distributed as dist

from . import _checks, _native
from ._errors import Error

_MAX_RANKS: Final = 1024


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    all_gather: Callable[[Any], list[Any]]
    process_group: Callable[[], "dist.ProcessGroup | None"] = lambda: None
    """A weak reference, so that the application can destroy the group. It gives None for mpi4py."""
    empty_places: int = 0
    """The last ranks of `size`, which no process has yet."""

    def with_places(self, max_ranks: Any) -> "Group":
        if max_ranks is None or _checks.integer("max_ranks", max_ranks, bits=31) == self.size:
            return self
        if not self.size < max_ranks <= _MAX_RANKS:
            raise ValueError(
                f"max_ranks is {max_ranks}; use from the group's size, {self.size}, to {_MAX_RANKS}"
            )
        # The process group is left out, because it no longer has a rank for each share of the experts.
        return Group(self.rank, int(max_ranks), self.all_gather, empty_places=int(max_ranks) - self.size)

    def connect(self, all_gather: Callable[[bytes], list[bytes]], config: _native.Config) -> _native.Exchange:
        config.max_ranks = self.size
        return _native.Exchange(self.rank, self.size - self.empty_places, all_gather, config)

    def require_equal(self, **values: object) -> None:
        """Collective: raises the same error on all ranks unless they pass the same values."""
        first, *others = self.all_gather(values)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise Error(
                        f"rank {rank} and rank 0 disagree on {name} ({theirs.get(name)} and {value}); "
                        "pass the same value on all ranks"
                    )


def is_mesh(group: Any) -> bool:
    return dist.is_available() and isinstance(group, dist.device_mesh.DeviceMesh)


def _expert_dimension(mesh: Any) -> Any:
    if mesh.ndim > 1 and "ep" not in (mesh.mesh_dim_names or ()):
        raise ValueError(
            f"group is a DeviceMesh of {mesh.ndim} dimensions named {mesh.mesh_dim_names}; name the one that "
            'divides the experts "ep", or pass that dimension alone, as mesh[name]'
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"group is {mesh!r}; pass a DeviceMesh that this rank belongs to")
    return mesh.get_group("ep" if mesh.ndim > 1 else 0)


def adapt(group: Any) -> Group:
    if isinstance(group, Group):
        return group
    if all(hasattr(group, name) for name in ("Get_rank", "Get_size", "allgather")):
        return Group(group.Get_rank(), group.Get_size(), group.allgather)
    if is_mesh(group):
        group = _expert_dimension(group)
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ValueError(
            f"group is {group!r}; pass a torch.distributed group that this rank belongs to "
            "(after init_process_group), a DeviceMesh, or an mpi4py communicator"
        )

    def all_gather(mine: Any) -> list[Any]:
        gathered: list[Any] = [None] * group.size()
        # The collective's own tensors must not follow the application's default device or mode.
        with torch.device("cpu"), torch.inference_mode(False):
            dist.all_gather_object(gathered, mine, group)
        return gathered

    return Group(group.rank(), group.size(), all_gather, weakref.ref(group))
