"""Formats the result of `ferry doctor` as text."""

import operator
import statistics
import textwrap
from collections.abc import Iterator
from typing import Any, Final

from ..bench.report import aligned
from .formatting import PAIR_KINDS, format_bytes, format_ranks

_WIDTH: Final = 110
_RATE: Final = operator.itemgetter("gb_per_s")
_LINKS: Final = {"self": "-", "nvlink": "NVLink", "pcie": "PCIe", "none": "NONE"}
_LINK_COSTS: Final = {
    "load_ns": "load, ns",
    "idle_fence_ns": "idle fence, ns",
    "fence_ns": "fence after writes, ns",
    "read_gb_per_s": "read, GB/s",
    "write_gb_per_s": "write, GB/s",
}
_MAX_LINK_ROWS: Final = 16


def _wrapped(head: str, body: str) -> list[str]:
    """Wraps `head + body`, and indents the later lines to the start of `body`."""
    return textwrap.wrap(
        body,
        _WIDTH,
        initial_indent=head,
        subsequent_indent=" " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    ) or [head.rstrip()]


def _table(rows: list[dict[str, str]]) -> list[str]:
    return [f"    {line}" for line in aligned(rows)]


def _gpus(gpus: dict[str, Any]) -> Iterator[str]:
    if not (visible := gpus["visible"]):
        yield from _wrapped("  GPUs: ", f"none ({gpus['why_none'] or 'none is visible'})")
        return
    yield "  GPUs:"
    for index, gpu in enumerate(visible):
        yield (
            f"    {index}: {gpu['name']} at {gpu['pci']}, {gpu['architecture']}, {gpu['sms']} SMs, "
            f"{format_bytes(gpu['memory_bytes'])}; {gpu['why_no_rdma'] or 'has GPUDirect RDMA'}"
        )
    if len(visible) > 1:
        rows = [
            {"peer access": f"from {index}"}
            | {str(peer): _LINKS[link] for peer, link in enumerate(gpu["peers"])}
            for index, gpu in enumerate(visible)
        ]
        yield from _table(rows)


def _nic(nic: dict[str, Any]) -> str:
    traits = {
        nic["pci"]: nic["pci"],
        f"{nic['gigabits']:g} Gbit/s": nic["gigabits"],
        "RDMA": nic["rdma"],
        "GPU memory": nic["device_memory"],
        "only if named": not nic["by_default"],
    }
    listed = ", ".join(words for words, holds in traits.items() if holds)
    return f"{nic['name']} ({listed})" if listed else str(nic["name"])


def _transports(transports: list[dict[str, Any]]) -> Iterator[str]:
    yield "  Transports:"
    width = max(len(each["name"]) for each in transports)
    for each in transports:
        nics = ", ".join(map(_nic, each["nics"]))
        state = (
            f"not usable: {each['reason']}" if not each["usable"] else f"usable: {nics}" if nics else "usable"
        )
        yield from _wrapped(f"    {each['name']:{width}}  ", state)


def _nic_map(host: dict[str, Any]) -> Iterator[str]:
    why = host["topology"]["why_unknown"]
    yield from _wrapped(
        "  Topology: ", f"unknown, so all NICs count as equally near: {why}" if why else "known"
    )
    rows = [
        {"local rank": str(host["ranks"].index(entry["rank"])), "GPU": entry["gpu"] or "-"}
        | {name: ",".join(entry["nics"].get(name, [])) or "-" for name in host["nic_map"][0]["nics"]}
        for entry in host["nic_map"]
    ]
    if len(rows[0]) > 2:
        yield "  NICs of each rank:"
        yield from _table(rows)


def _limits(limits: dict[str, Any]) -> list[str]:
    size = {
        name.removesuffix("_bytes"): format_bytes(limits[name]) for name in limits if name.endswith("_bytes")
    }
    lifted = (
        " (lifted by CAP_IPC_LOCK)" if limits["cap_ipc_lock"] and limits["locked_bytes"] is not None else ""
    )
    return _wrapped(
        "  Limits: ",
        f"locked memory {size['locked']}{lifted}; /dev/shm {size['shm']}, with {size['shm_free']} free; "
        f"file size {size['file']}; address space {size['address_space']}; "
        f"open files {limits['open_files'] or 'unlimited'}",
    )


def _host(host: dict[str, Any]) -> Iterator[str]:
    if software := host["software"]:
        build = "CUDA and CPU" if software["built_with_cuda"] else "CPU-only"
        yield f"  Ferry {software['ferry']} ({build}), torch {software['torch']}, {software['cores']} cores"
    if host["gpus"]:
        yield from _gpus(host["gpus"])
    if host["transports"]:
        yield from _transports(host["transports"])
    if host["topology"]:
        yield from _nic_map(host)
    if host["limits"]:
        yield from _limits(host["limits"])


def _hosts(hosts: list[dict[str, Any]]) -> Iterator[str]:
    """Hosts that are alike are shown once, so that an odd one stands out."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for host in hosts:
        name = host["software"]["name"] if host["software"] else "unknown"
        alike.setdefault(tuple(_host(host)), []).append(f"{name} ({format_ranks(host['ranks'])})")
    for lines, names in alike.items():
        yield from _wrapped("Host " if len(names) == 1 else "Hosts ", ", ".join(names))
        yield from (*lines, "")


def _settings(settings: list[dict[str, Any]]) -> Iterator[str]:
    names = [setting["name"] for setting in settings]
    yield "Settings"
    for setting in settings:
        where = f" on {format_ranks(setting['ranks'])}" if names.count(setting["name"]) > 1 else ""
        default = f"{setting['value']} (default)" if setting["value"] else "(not set)"
        value = setting["value"] if setting["is_set"] else default
        yield f"  {setting['name']:{max(map(len, names))}}  {value}{where}"
    yield ""


def _bandwidth(ranks: int, pairs: list[dict[str, Any]]) -> Iterator[str]:
    yield "  GB/s of a dispatch from one rank to another, with the others idle:"
    if len(pairs) == ranks * (ranks - 1):
        rates = {(pair["source"], pair["target"]): f"{pair['gb_per_s']:.2f}" for pair in pairs}
        rows = [
            {"from": str(source)}
            | {f"to {target}": rates.get((source, target), "-") for target in range(ranks)}
            for source in range(ranks)
        ]
    else:
        rows = [
            {
                "pairs": f"{len(alike)} {where}",
                "median": f"{statistics.median(map(_RATE, alike)):.2f}",
                "slowest": "{gb_per_s:.2f} ({source} to {target})".format(**min(alike, key=_RATE)),
                "fastest": "{gb_per_s:.2f} ({source} to {target})".format(**max(alike, key=_RATE)),
            }
            for across, where in PAIR_KINDS.items()
            if (alike := [pair for pair in pairs if pair["across_nodes"] == across])
        ]
    yield from _table(rows)


def _link(device: str, measured: list[dict[str, Any]]) -> Iterator[str]:
    """A row for each pair, or in a large group their median and worst. Own memory is for comparison."""
    own = [costs for costs in measured if costs["source"] == costs["target"]]
    remote = [costs for costs in measured if costs["source"] != costs["target"]]
    on_gpu = device == "cuda"
    columns = {name: heading for name, heading in _LINK_COSTS.items() if on_gpu or "fence" not in name}

    def row(label: str, alike: list[dict[str, Any]], worst: bool = False) -> dict[str, str]:
        cells = {"memory": label}
        for name, heading in columns.items():
            is_time = name.endswith("_ns")
            pick: Any = statistics.median if not worst else max if is_time else min
            cells[heading] = format(pick(costs[name] for costs in alike), ".0f" if is_time else ".1f")
        return cells

    rows = [row("own (median)", own)]
    if len(remote) <= _MAX_LINK_ROWS:
        rows += [row("{source} to {target}".format(**costs), [costs]) for costs in remote]
    else:
        rows += [row("next rank's (median)", remote), row("next rank's (worst)", remote, worst=True)]
    yield f"  What one {'SM' if on_gpu else 'thread'} pays to reach the next rank of its node:"
    yield from _table(rows)
    if shared := {costs[end] for costs in remote if costs["same_gpu"] for end in ("source", "target")}:
        yield from _wrapped(
            "  ", f"Pairs among {format_ranks(sorted(shared))} share a GPU, so they measure no link."
        )


def _exchange(result: dict[str, Any]) -> Iterator[str]:
    exchange = result["exchange"]
    yield f"Exchange on {result['device']}"
    nodes, networks = exchange["nodes"], exchange["networks"]
    members = (
        [rank for rank, node_of_rank in enumerate(nodes) if node_of_rank == node]
        for node in range(max(nodes) + 1)
    )
    yield from _wrapped("  Nodes: ", "; ".join(map(format_ranks, members)))
    for path in dict.fromkeys(filter(None, networks)):
        users = format_ranks(rank for rank, theirs in enumerate(networks) if theirs == path)
        yield from _wrapped("  Network: ", f"{path}, on {users}")
    if exchange["verified"]:
        yield "  Dispatch and combine match plain torch, bit for bit."
    if exchange["rings_verified"]:
        yield "  Rows stay right on every path after its buffers have wrapped around."
    if result["pairs"]:
        yield from _bandwidth(result["ranks"], result["pairs"])
    if result["link"]:
        yield from _link(result["device"], result["link"])
    yield ""


def _problems(result: dict[str, Any]) -> Iterator[str]:
    for problem in result["problems"]:
        where = "all ranks" if len(problem["ranks"]) == result["ranks"] else format_ranks(problem["ranks"])
        yield f"{problem['severity'].upper()} on {where}"
        yield from _wrapped("  ", problem["what"])
        yield from (*_wrapped("  Remedy: ", problem["remedy"]), "")
    if result["skipped"]:
        yield f"Skipped after a failure: {', '.join(result['skipped'])}."
    severities = [problem["severity"] for problem in result["problems"]]
    yield f"Errors: {severities.count('error')}. Warnings: {severities.count('warning')}."


def text(result: dict[str, Any]) -> str:
    lines = list(_hosts(result["hosts"]))
    if result["settings"]:
        lines += _settings(result["settings"])
    if result["exchange"]:
        lines += _exchange(result)
    return "\n".join([*lines, *_problems(result)])
