"""Merges the ranks' findings into the result of `ferry doctor`. Any rank may lack any step."""

from typing import Any

from ..bench.options import Options
from . import problems
from .checks import Findings


def _host(ranks: list[int], findings: dict[int, Findings]) -> dict[str, Any]:
    def first(step: str) -> Any:
        return next((findings[rank][step] for rank in ranks if step in findings[rank]), None)

    topology = first("topology")
    return {
        "ranks": ranks,
        "software": first("host"),
        "limits": first("limits"),
        "gpus": first("gpus"),
        "transports": first("transports"),
        "topology": topology and {name: topology[name] for name in ("why_unknown", "rdma_devices")},
        "nic_map": [
            {
                "rank": rank,
                "gpu": findings[rank].get("device", {}).get("pci") or None,
                "nics": {name: rails["nics"] for name, rails in findings[rank]["topology"]["rails"].items()},
            }
            for rank in ranks
            if "topology" in findings[rank]
        ],
    }


def _settings(findings: dict[int, Findings]) -> list[dict[str, Any]]:
    """An entry for each setting and each value that it has."""
    ranks_with: dict[str, dict[tuple[str, bool], list[int]]] = {}
    for rank, each in findings.items():
        for setting in each.get("settings", {}).get("known", []):
            values = ranks_with.setdefault(setting["name"], {})
            values.setdefault((setting["value"], setting["is_set"]), []).append(rank)
    return [
        {"name": name, "value": value, "is_set": is_set, "ranks": ranks}
        for name, values in ranks_with.items()
        for (value, is_set), ranks in values.items()
    ]


def _exchange(ranks: int, findings: dict[int, Findings]) -> dict[str, Any] | None:
    made = {rank: each["set-up"] for rank, each in findings.items() if "set-up" in each}
    if not made:
        return None
    checks = [each["round trip"] for each in findings.values() if "round trip" in each]
    return {
        "nodes": next(iter(made.values()))["nodes"],
        "networks": [made[rank]["network"] if rank in made else None for rank in range(ranks)],
        "verified": len(checks) == ranks and all(all(calls.values()) for calls in checks),
        "rings_verified": [each.get("rings") for each in findings.values()] == [[]] * ranks,
    }


def summarize(options: Options, findings: dict[int, Findings]) -> dict[str, Any]:
    hosts: dict[int | None, list[int]] = {}
    for rank, each in findings.items():
        hosts.setdefault(each.get("host", {}).get("id"), []).append(rank)
    pairs = [pair for each in findings.values() for pair in each.get("pairs", [])]
    pairs.sort(key=lambda pair: (pair["source"], pair["target"]))

    found: dict[problems.Problem, list[int]] = {}
    for ranks in hosts.values():
        host_findings = [findings[rank] for rank in ranks]
        for rank in ranks:
            for problem in problems.of_rank(findings[rank], host_findings):
                found.setdefault(problem, []).append(rank)
    found |= problems.of_group(options.ranks, findings, pairs)

    skipped = list(dict.fromkeys(step for each in findings.values() for step in each["skipped"]))
    return {
        "ok": not skipped and all(problem.severity != "error" for problem in found),
        "ranks": options.ranks,
        "device": options.device,
        "hosts": [_host(ranks, findings) for ranks in hosts.values()],
        "settings": _settings(findings),
        "exchange": _exchange(options.ranks, findings),
        "pairs": pairs,
        "link": [costs for rank in sorted(findings) for costs in findings[rank].get("link", [])],
        "skipped": skipped,
        "problems": [problem._asdict() | {"ranks": sorted(ranks)} for problem, ranks in found.items()],
    }
