"""How a group's ranks are spread over nodes, in DeepEP 2's terms."""

import contextlib
import weakref
from typing import Any, Final

import torch.distributed as dist

from ferry_ep import _group

from ._arguments import entry
from ._link import Link

_NODES: Final[weakref.WeakKeyDictionary[Any, list[int]]] = weakref.WeakKeyDictionary()


def physical(nodes: list[int]) -> tuple[int, int]:
    """`nodes` has each rank's node."""
    count = max(nodes) + 1
    return count, max(map(nodes.count, range(count)))


def logical(nodes: list[int], hybrid: bool) -> tuple[int, int]:
    """Two levels need nodes of equally many consecutive ranks."""
    count, size = physical(nodes)
    regular = count * size == len(nodes) and nodes == sorted(nodes)
    return (count, size) if hybrid and regular else (1, len(nodes))


def remember(group: Any, link: Link) -> None:
    with contextlib.suppress(TypeError):  # Some communicators have no hash, and are asked each time.
        _NODES[_key(group)] = link.nodes


def _key(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def _nodes_of(group: Any) -> list[int]:
    with contextlib.suppress(KeyError, TypeError):
        return _NODES[_key(group)]
    with contextlib.closing(Link(_group.adapt(group), 0)) as link:
        remember(group, link)
        return link.nodes


@entry
def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The number of nodes, and the ranks of the largest, for a group or a buffer.

    It is collective only while this rank has neither asked about the group nor made a DeepEP 2 buffer on it.
    """
    if hasattr(group, "num_nvlink_ranks"):
        return group.num_rdma_ranks, group.num_nvlink_ranks
    return physical(_nodes_of(group))


@entry
def get_logical_domain_size(group: Any, allow_hybrid_mode: bool | None = True) -> tuple[int, int]:
    """The numbers of scale-out and of scale-up ranks, likewise. A buffer has its own `allow_hybrid_mode`."""
    if hasattr(group, "num_scaleup_ranks"):
        return group.num_scaleout_ranks, group.num_scaleup_ranks
    return logical(_nodes_of(group), allow_hybrid_mode is None or allow_hybrid_mode)
