"""`ferry plan`: the library gives the memory and the payload, and this derives the times on the links."""

import argparse
import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from typing import Any, Final

import torch

from . import _native
from ._outputs import FORMATS
from ._requests import LAYOUTS
from .bench import loads
from .bench.inputs import make_routing
from .bench.options import Workload, add_model_arguments, given, model_of, values_for
from .bench.report import aligned, batch_line, load_line

SUMMARY = "Estimate the memory and the payload on each link for a model and a cluster, without running it."
_MAX_NICS: Final = 1024
# The counts of one rank, as the library names them.
_COUNTS: Final = [name for name in vars(_native.RankTraffic) if not name.startswith("_")]
_NOTES: Final = """MB count payload only: rows, scales, ids and weights. Headers and flags are left out.
MB and messages are means over the ranks. The busiest link or NIC is counted in one direction.
Times are a model, not a measurement: the busiest link's bytes at its full rate. A real call
takes longer."""


@dataclasses.dataclass(frozen=True)
class Options(Workload):
    ranks_per_node: int
    nics_per_node: int
    link_gb_per_s: float
    nic_gbit_per_s: float
    gpu_direct: bool
    push: bool
    local_pass: bool
    max_tokens: int
    layout: str
    quantize: str | None
    decode: bool
    rank_partials: bool
    spare_experts: int = 0
    expert_bytes: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--nodes", type=int, metavar="N", help="default: 1")
    size.add_argument(
        "--ranks", type=int, metavar="N", help="in place of --nodes; the last node may be smaller"
    )
    add("--gpus-per-node", "--ranks-per-node", type=int, metavar="N", help="default: 8")
    add("--nics-per-node", type=int, metavar="N", help="default: one per GPU")
    add("--link-gb-per-s", type=float, default=450.0, metavar="R", help="a GPU's, one way; default: 450")
    add("--nic-gbit-per-s", type=float, default=400.0, metavar="R", help="a NIC's, one way; default: 400")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    add(
        "--no-gpu-direct", dest="gpu_direct", action="store_false", help="NICs write to host memory, like tcp"
    )
    add("--push", action="store_true", help="senders write to their peers, as without NVLink")
    add("--no-local-pass", dest="local_pass", action="store_false", help="as with FERRY_LOCAL_PASS=off")
    add("--tokens", type=int, metavar="T", help="per rank; default: 4096, or 128 for --decode")
    add("--max-tokens", type=int, metavar="T", help="sizes the window; default: --tokens")
    add_model_arguments(parser)
    loads.add_arguments(parser)
    add("--layout", choices=("expert", "rank"), default="expert", help="default: %(default)s")
    add("--quantize", choices=FORMATS, help="the format that dispatch quantises its BF16 rows to")
    add("--decode", action="store_true", help="dispatch has a capacity, so a small batch is low-latency")
    add("--rank-partials", action="store_true", help="as in combine, or for a combine in halves")


def resolve(arguments: argparse.Namespace) -> Options:
    per_node = given(arguments, "gpus_per_node", 8)
    ranks = given(arguments, "ranks", given(arguments, "nodes", 1) * per_node)
    per_node = min(per_node, ranks)
    tokens = given(arguments, "tokens", 128 if arguments.decode else 4096)
    max_tokens = given(arguments, "max_tokens", tokens)
    model = model_of(arguments, ranks, max(tokens, max_tokens))
    nics = given(arguments, "nics_per_node", per_node, maximum=_MAX_NICS)
    for name in ("link_gb_per_s", "nic_gbit_per_s"):
        if not 1e-6 <= (rate := getattr(arguments, name)) < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} is {rate}; use a finite rate of 0.000001 or more")
    cluster = {"ranks": ranks, "ranks_per_node": per_node, "nics_per_node": nics}
    model |= loads.resolve(arguments, model["experts"], ranks)
    return Options(**values_for(Options, arguments, tokens=tokens, max_tokens=max_tokens, **cluster, **model))


def estimate(options: Options) -> dict[str, Any]:
    """The result of `ferry plan --json`. Every list in it is indexed by rank."""
    planner = None
    if options.spare_experts:
        node_of = [rank // options.ranks_per_node for rank in range(options.ranks)]
        planner = loads.Planner(options, options.spare_experts, options.expert_bytes, node_of)
    native = _native.Estimate(
        ranks=options.ranks,
        num_experts=planner.slots if planner else options.experts,
        hidden=options.hidden,
        topk=options.topk,
        max_tokens=options.max_tokens,
        ranks_per_node=options.ranks_per_node,
        tokens=options.tokens,
        on_cpu=options.device == "cpu",
        host_staged=not options.gpu_direct,
        push=options.push,
        local_pass=options.local_pass,
        layout=LAYOUTS[options.layout],
        quantize=_native.Quantize[(options.quantize or "none").upper()],
        has_capacity=options.decode,
        rank_partials=options.rank_partials,
    )
    rows = torch.zeros(options.ranks, dtype=torch.int64)
    for rank in range(options.ranks):
        native.route(rank, ids := planner.routing(rank) if planner else make_routing(options, rank))
        if planner:
            rows += planner.rows_from(ids)
    nodes, footprints = native.members(), native.footprints()
    rails = _rails(options, nodes)
    return dataclasses.asdict(options) | {
        "nodes": len(nodes),
        "window_bytes": [each.window_bytes + each.host_bytes for each in footprints],
        "host_bytes": [each.host_bytes for each in footprints],
        "registered_bytes": [each.registered_bytes for each in footprints],
        "dispatch": _call(options, native.dispatch(), rails),
        "combine": _call(options, native.combine(), rails),
        "balance": planner.summary(rows.tolist()) if planner else None,
    }


def _rails(options: Options, nodes: list[list[int]]) -> dict[int, list[int]]:
    """Each rank's NICs, as the library would assign them. They are numbered across the whole cluster."""
    if len(nodes) == 1:
        return {}
    nics = options.nics_per_node
    assigned = {size: _native.share_nics(size, nics) for size in set(map(len, nodes))}
    return {
        rank: [node * nics + index for index in rails]
        for node, members in enumerate(nodes)
        for rank, rails in zip(members, assigned[len(members)], strict=True)
    }


def _busiest_nic(by_rank: Sequence[int], rails: dict[int, list[int]]) -> float:
    loads: dict[int, float] = collections.defaultdict(float)
    for rank, nics in rails.items():
        for nic in nics:
            loads[nic] += by_rank[rank] / len(nics)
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


def _megabytes(values: list[int]) -> str:
    smallest, largest = (f"{value / 1e6:.1f}" for value in (min(values), max(values)))
    return f"{largest} MB" if smallest == largest else f"{smallest} to {largest} MB"


def _cluster(plan: dict[str, Any]) -> str:
    link = f"a link of {plan['link_gb_per_s']:g} GB/s a rank"
    if plan["nodes"] == 1:
        return f"{plan['ranks']} ranks in one node; {link}"
    rest = plan["ranks"] % plan["ranks_per_node"]
    return (
        f"{plan['ranks']} ranks in {plan['nodes']} nodes of {plan['ranks_per_node']}"
        f"{f' (the last has {rest})' if rest else ''}; {link}, "
        f"and {plan['nics_per_node']} x {plan['nic_gbit_per_s']:g} Gbit/s of NICs a node"
    )


def _memory(plan: dict[str, Any]) -> str:
    line = f"Memory: {_megabytes(plan['window_bytes'])} a rank."
    if plan["nodes"] == 1:
        return line
    if plan["device"] == "cuda":
        line += f" Of that, {_megabytes(plan['host_bytes'])} is on the host."
    return f"{line} The NICs register {_megabytes(plan['registered_bytes'])}."


def _cells(name: str, call: dict[str, Any], across: bool) -> dict[str, str]:
    model = call["model"]
    cells = {
        "call": name,
        "path": "low-latency" if call["low_latency"] else "high-throughput",
        "link MB": f"{statistics.fmean(call['link_bytes']) / 1e6:.2f}",
        "busiest link": f"{call['busiest_link_bytes'] / 1e6:.2f}",
    }
    if across:
        cells |= {
            "net MB": f"{statistics.fmean(call['net_bytes_sent']) / 1e6:.2f}",
            "messages": f"{statistics.fmean(call['messages']):.0f}",
            "busiest NIC": f"{call['busiest_nic_bytes'] / 1e6:.2f}",
            "bound by": "NIC" if model["nic_us"] > model["link_us"] else "link",
        }
    return cells | {"model us": f"{model['least_us']:.1f}"}


def table(plan: dict[str, Any]) -> str:
    names = {"dispatch": f"dispatch {plan['quantize'] or 'bf16'}", "combine": "combine bf16"}
    rows = aligned([_cells(name, plan[call], plan["nodes"] > 1) for call, name in names.items()])
    head = f"{_cluster(plan)}\n{batch_line(plan)}, by {plan['layout']}"
    load = [load_line(plan)] if plan["balance"] else []
    return "\n\n".join([head, _memory(plan), *load, "\n".join(rows), _NOTES])


def run(arguments: argparse.Namespace) -> int:
    plan = estimate(resolve(arguments))
    print(json.dumps(plan) if arguments.json else table(plan))
    return 0
