"""Process groups for the ranks that hold copies of the same weights, and a barrier with a timeout."""

import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Final

import torch.distributed as dist

from .. import _group
from ._sharding import Sharding

Ranks = tuple[int, ...]

# The groups made from each parent group. A model that is built repeatedly reuses them.
_SUBGROUPS: Final["weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Any, Any]]"] = (
    weakref.WeakKeyDictionary()
)
# The cached results of `replicas_within`, by the ranks of the group that was asked about.
_REPLICAS: Final["weakref.WeakKeyDictionary[Sharding, dict[Ranks, Any]]"] = weakref.WeakKeyDictionary()


def ranks_of(group: dist.ProcessGroup) -> Ranks:
    return tuple(sorted(dist.get_process_group_ranks(group)))


def resolve(group: Any) -> dist.ProcessGroup:
    """Returns the default group for None, and a group of all its ranks for a mesh."""
    if _group.is_mesh(group) and group.ndim > 1:
        ranks, world = tuple(sorted(group.mesh.flatten().tolist())), resolve(None)
        if len(ranks) == world.size():
            return world
        made = _SUBGROUPS.setdefault(world, {})
        if ranks not in made:
            made[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
        group = made[ranks]
    resolved = _group.adapt(group).process_group()
    if resolved is None:
        raise ValueError(f"group is {group!r}; pass a torch.distributed group or a DeviceMesh")
    return resolved


def split(parent: dist.ProcessGroup, keys: Sequence[Hashable]) -> dist.ProcessGroup:
    """Collective: the group of those ranks of `parent` whose entry in `keys` equals this rank's."""
    members: dict[Hashable, list[int]] = {}
    for rank, key in zip(dist.get_process_group_ranks(parent), keys, strict=True):
        members.setdefault(key, []).append(rank)
    if len(members) == 1:
        return parent
    parts, made = tuple(map(tuple, members.values())), _SUBGROUPS.setdefault(parent, {})
    if parts not in made:
        backend = dist.get_backend(parent)
        if parent.size() == dist.get_world_size():
            made[parts], _ = dist.new_subgroups_by_enumeration(list(members.values()), backend=backend)
        else:
            mine = members[keys[parent.rank()]]
            made[parts] = dist.new_group(mine, backend=backend, use_local_synchronization=True)
    group: dist.ProcessGroup = made[parts]
    return group


def replicas_within(group: dist.ProcessGroup, sharding: Sharding) -> dist.ProcessGroup | None:
    """Collective the first time: the ranks of `group` that hold this rank's experts, if others do."""
    ranks, own = ranks_of(group), sharding.group
    if not (set(ranks_of(own)) <= set(ranks) if own is not None else len(ranks) % sharding.size == 0):
        where = f"{sharding.size} ranks" if own is None else f"the ranks {list(ranks_of(own))}"
        raise ValueError(
            f"group has size {len(ranks)} and the ranks {list(ranks)}, but the experts are on {where}; "
            "pass a group that includes those"
        )
    if len(ranks) == sharding.size:
        return None
    known = _REPLICAS.setdefault(sharding, {})
    if ranks not in known:
        positions = _group.adapt(group).all_gather((sharding.rank, sharding.size))
        sizes = sorted({size for _, size in positions})
        if len(sizes) > 1:
            raise ValueError(f"group joins exchanges of {sizes} ranks; give every replica as many ranks")
        known[ranks] = split(group, positions)
    replicas: dist.ProcessGroup = known[ranks]
    return replicas


def timed_barrier(group: dist.ProcessGroup, purpose: str, timeout: float) -> bool:
    """Returns whether all ranks of `group` call this in time.

    It counts them in the store, because a collective that some ranks skip would pair with their next one.
    """
    store = dist.distributed_c10d._get_process_group_store(group)
    key, deadline = f"ferry/{purpose}", time.monotonic() + timeout
    complete = -(-store.add(key, 1) // group.size()) * group.size()
    while store.add(key, 0) < complete:
        if time.monotonic() > deadline:
            store.add(key, -1)
            return False
        time.sleep(0.01)
    return True
