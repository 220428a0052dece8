"""What one SM pays to reach the next rank's memory, which one GPU cannot tell."""

from collections.abc import Sequence
from typing import Any

from .. import Exchange
from .._group import Group


def measure(exchange: Exchange, group: Group, locations: Sequence[tuple[int, str]]) -> list[dict[str, Any]]:
    """Collective. This rank's own memory comes first. `locations` are each rank's host and GPU."""
    here = locations[group.rank]
    return [
        {
            "source": group.rank,
            "target": costs.target,
            "same_gpu": bool(here[1]) and locations[costs.target] == here,
            "load_ns": round(costs.load_ns, 1),
            "idle_fence_ns": round(costs.idle_fence_ns, 1),
            "fence_ns": round(costs.fence_ns, 1),
            "read_gb_per_s": round(costs.read_rate / 1e9, 3),
            "write_gb_per_s": round(costs.write_rate / 1e9, 3),
            "verified": costs.verified,
        }
        for costs in exchange.backend.native.measure_link(group.rank, group.size, group.all_gather)
    ]
