"""How a group's ranks are spread over nodes, in DeepEP 2's terms."""

import contextlib
import weakref
from typing import Any, Final

import torch.distributed as dist

from ._arguments import public_call
from ._connection import connect

_NODES: Final[weakref.WeakKeyDictionary[Any, tuple[int, ...]]] = weakref.WeakKeyDictionary()


def physical(nodes: tuple[int, ...]) -> tuple[int, int]:
    """`nodes` has each rank's node."""
    count = max(nodes) + 1
    return count, max(map(nodes.count, range(count)))


def logical(nodes: tuple[int, ...], hybrid: bool) -> tuple[int, int]:
    """Two levels need nodes of equally many consecutive ranks."""
    count, size = physical(nodes)
    regular = count * size == len(nodes) and list(nodes) == sorted(nodes)
    return (count, size) if hybrid and regular else (1, len(nodes))


def remember(group: Any, nodes: tuple[int, ...]) -> None:
    with contextlib.suppress(TypeError):  # Some communicators have no hash, and are asked each time.
        _NODES[_key(group)] = nodes


def _key(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def _nodes_of(group: Any) -> tuple[int, ...]:
    with contextlib.suppress(KeyError, TypeError):
        return _NODES[_key(group)]
    with connect(group, 0)[0] as exchange:
        remember(group, exchange.nodes)
        return exchange.nodes


@public_call
def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The number of nodes, and the ranks of the largest, for a group or a buffer.

    It is collective only while this rank has neither asked about the group nor made a DeepEP 2 buffer on it.
    """
    if hasattr(group, "num_nvlink_ranks"):
        return group.num_rdma_ranks, group.num_nvlink_ranks
    return physical(_nodes_of(group))


@public_call
def get_logical_domain_size(group: Any, allow_hybrid_mode: bool | None = True) -> tuple[int, int]:
    """The numbers of scale-out and of scale-up ranks, likewise. A buffer has its own `allow_hybrid_mode`."""
    if hasattr(group, "num_scaleup_ranks"):
        return group.num_scaleout_ranks, group.num_scaleup_ranks
    return logical(_nodes_of(group), allow_hybrid_mode is None or allow_hybrid_mode)
