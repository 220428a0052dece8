"""Formats the result of `ferry plan` as a table."""

import statistics
from typing import Any

from ..bench.report import aligned, batch_line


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
    return "\n".join(
        [
            _cluster(plan),
            f"{batch_line(plan)}, by {plan['layout']}",
            "",
            _memory(plan),
            "",
            *aligned([_cells(name, plan[call], plan["nodes"] > 1) for call, name in names.items()]),
            "",
            "MB count payload only: rows, scales, ids and weights. Headers and flags are left out.",
            "MB and messages are means over the ranks. The busiest link or NIC is counted in one direction.",
            "Times are a model, not a measurement: the busiest link's bytes at its full rate. A real call",
            "takes longer.",
        ]
    )
