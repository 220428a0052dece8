"""Set-up among some or all ranks of a group, apart from the group's own collectives and their order."""

import pickle
import uuid
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from ferry_ep.backend import adapt_group


def private_store(group: Any) -> Store:
    """Collective. A part of the group's store whose keys no one else uses."""
    peers = adapt_group(group)
    process_group = peers.process_group()
    if process_group is None:
        raise ValueError(f"group is a {type(group).__name__}; this call needs a torch.distributed group")
    prefix = peers.all_gather(uuid.uuid4().hex)[0]
    return PrefixStore(f"ferry/{prefix}", dist.distributed_c10d._get_process_group_store(process_group))


class Subgroup:
    """Some ranks of a store, with the methods of an mpi4py communicator that an exchange uses."""

    def __init__(self, store: Store, ranks: list[int], rank: int) -> None:
        self._store, self._ranks, self._rank, self._calls = store, ranks, rank, 0

    def Get_rank(self) -> int:
        return self._ranks.index(self._rank)

    def Get_size(self) -> int:
        return len(self._ranks)

    def allgather(self, mine: Any) -> list[Any]:
        self.post(mine)
        return self.collect()

    def post(self, mine: Any) -> None:
        """The half of `allgather` that waits for no peer. A rank may leave out the other."""
        self._calls += 1
        self._store.set(f"{self._calls}/{self._rank}", pickle.dumps(mine))  # type: ignore[arg-type]

    def collect(self) -> list[Any]:
        return [pickle.loads(self._store.get(f"{self._calls}/{rank}")) for rank in self._ranks]
