"""Gets the memory and the payload bytes from the library, and derives the times that the links allow."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Final

from .. import _native
from .._outputs import FORMATS
from .._requests import LAYOUTS
from ..bench.inputs import make_routing
from .options import Options

_COUNTS: Final = (
    "link_bytes",
    "link_in",
    "link_out",
    "net_bytes_sent",
    "net_bytes_received",
    "credit_bytes",
    "messages",
)


def estimate(options: Options) -> dict[str, Any]:
    """The result of `ferry plan --json`. Every list in it is indexed by rank."""
    native = _native.Estimate(
        ranks=options.ranks,
        num_experts=options.experts,
        hidden=options.hidden,
        topk=options.topk,
        max_tokens=options.max_tokens,
        ranks_per_node=options.ranks_per_node,
        tokens=options.tokens,
        on_cpu=options.device == "cpu",
        host_staged=not options.gpu_direct,
        push=options.push,
        layout=LAYOUTS[options.layout],
        quantize=FORMATS[options.quantize].native if options.quantize else _native.Quantize.NONE,
        has_capacity=options.decode,
        rank_partials=options.rank_partials,
    )
    for rank in range(options.ranks):
        native.route(rank, make_routing(options, rank))
    nodes, footprints = native.members(), native.footprints()
    rails = _rails(options, nodes)
    return dataclasses.asdict(options) | {
        "nodes": len(nodes),
        "window_bytes": [each.window_bytes + each.host_bytes for each in footprints],
        "host_bytes": [each.host_bytes for each in footprints],
        "registered_bytes": [each.registered_bytes for each in footprints],
        "dispatch": _call(options, native.dispatch(), rails),
        "combine": _call(options, native.combine(), rails),
    }


def _rails(options: Options, nodes: list[list[int]]) -> dict[int, list[int]]:
    """Each rank's NICs, as the library would assign them. They are numbered across the whole cluster."""
    if len(nodes) == 1:
        return {}
    nic = {"name": "", "pci": "", "gigabits": 0.0, "rdma": True, "device_memory": True, "by_default": True}
    nics = [nic] * options.nics_per_node
    assigned = {size: _native.rails_of_host([""] * size, nics, "") for size in set(map(len, nodes))}
    return {
        rank: [node * len(nics) + index for index in rails]
        for node, members in enumerate(nodes)
        for rank, rails in zip(members, assigned[len(members)], strict=True)
    }


def _busiest_nic(by_rank: Sequence[int], rails: dict[int, list[int]]) -> float:
    loads: dict[int, float] = {}
    for rank, nics in rails.items():
        for nic in nics:
            loads[nic] = loads.get(nic, 0) + by_rank[rank] / len(nics)
    return max(loads.values(), default=0)


def _call(options: Options, traffic: _native.CallTraffic, rails: dict[int, list[int]]) -> dict[str, Any]:
    ranks = traffic.ranks
    counts = {name: [getattr(rank, name) for rank in ranks] for name in _COUNTS}
    # Links and NICs are full duplex, so the busier direction sets the time.
    link = max(*counts["link_in"], *counts["link_out"])
    nic = max(_busiest_nic(counts[name], rails) for name in ("net_bytes_sent", "net_bytes_received"))
    link_us, nic_us = link / options.link_gb_per_s / 1e3, nic * 8 / options.nic_gbit_per_s / 1e3
    return {
        "low_latency": traffic.low_latency,
        **counts,
        "busiest_link_bytes": link,
        "busiest_nic_bytes": round(nic),
        "model": {"link_us": link_us, "nic_us": nic_us, "least_us": max(link_us, nic_us)},
    }
