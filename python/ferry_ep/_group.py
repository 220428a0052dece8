"""One view of a torch.distributed group or an mpi4py communicator, for set-up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ._errors import Error


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    all_gather: Callable[[Any], list[Any]]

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


def adapt(group: Any) -> Group:
    if all(hasattr(group, name) for name in ("Get_rank", "Get_size", "allgather")):
        return Group(group.Get_rank(), group.Get_size(), group.allgather)
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ValueError(
            f"group is {group!r}; pass a torch.distributed group that this rank belongs to "
            "(after init_process_group), or an mpi4py communicator"
        )

    def all_gather(mine: Any) -> list[Any]:
        gathered: list[Any] = [None] * group.size()
        # The collective's own tensors must not follow the application's default device or mode.
        with torch.device("cpu"), torch.inference_mode(False):
            dist.all_gather_object(gathered, mine, group)
        return gathered

    return Group(group.rank(), group.size(), all_gather)
