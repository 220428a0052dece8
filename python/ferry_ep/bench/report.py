"""Formats the result of `ferry bench` as a table."""

from typing import Any


def _ratio(part: float, whole: float | None, digits: int) -> str:
    return f"{part / whole:.{digits}f}" if whole else "-"


def _check(result: dict[str, Any]) -> dict[str, str]:
    return {"check": "ok" if result["verified"] else "WRONG"}


def _link(result: dict[str, Any]) -> dict[str, str]:
    return {"link MB": f"{result['link_bytes'] / 1e6:.2f}"}


def _net(result: dict[str, Any]) -> dict[str, str]:
    return {"net MB": f"{result['net_bytes'] / 1e6:.2f}", "writes": f"{result['net_writes']:.1f}"}


def aligned(results: list[dict[str, str]]) -> list[str]:
    rows = [list(results[0]), *(list(cells.values()) for cells in results)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def _has_passes(result: dict[str, Any]) -> bool:
    return any(operation["pass_us"] for operation in result["operations"])


def _cells(operation: dict[str, Any], result: dict[str, Any]) -> dict[str, str]:
    cells = {
        "operation": operation["name"],
        "us": f"{operation['us']:.0f}",
        "GB/s": f"{operation['gb_per_s']:.1f}",
    }
    if _has_passes(result):
        names = {"pass us": "pass_us", "alone": "pass_alone_us", "own GPU us": "own_gpu_us"}
        cells |= {name: f"{operation[key]:.0f}" if operation[key] else "-" for name, key in names.items()}
    if result["num_sms"]:
        cells["per SM"] = f"{operation['gb_per_s_per_sm']:.2f}"
    cells |= _link(operation)
    if network := result["network"]:
        sent = operation["net_bytes"]
        cells |= {
            **_net(operation),
            "/ least": _ratio(sent, operation["least_net_bytes"], 3),
            "/ plain": _ratio(sent / operation["us"] / 1e3, network["plain_gb_per_s"], 2),
        }
    else:
        cells["/ least"] = _ratio(operation["link_bytes"], operation["least_link_bytes"], 3)
    baseline = operation["baseline_us"]
    return cells | {
        f"{result['baseline'] or 'baseline'} us": f"{baseline:.0f}" if baseline else "-",
        "speed-up": f"{baseline / operation['us']:.1f}x" if baseline else "-",
        **_check(operation),
    }


def _notes(result: dict[str, Any]) -> list[str]:
    if not (network := result["network"]):
        notes = ["GB/s and link MB are per rank. The least is one row per token and remote rank."]
        if _has_passes(result):
            notes.append("Own GPU is the call with its local passes counted as they take for one rank alone.")
        return notes
    return [
        f"{result['nodes']} nodes over {network['path']}.",
        "This transport has no plain writes to compare with."
        if (plain := network["plain_gb_per_s"]) is None
        else f"Plain writes of one message each reach {plain:.2f} GB/s on the same rails.",
        "Rates, bytes and writes are per rank. The least is one row per token and remote node.",
    ]


def _halves(result: dict[str, Any]) -> list[str]:
    rows = [
        {"operation": operation["name"]}
        | {name.replace("_", " "): f"{operation[name]:.1f}" for name in ("send_us", "receive_us", "us")}
        | _link(operation)
        | _check(operation)
        for operation in result["halves"]
    ]
    note = "Each half is timed while its rank runs alone"
    if floor := result["floor"]:
        note += (
            f", on {result['halves_num_sms']} SMs.\nTimed alike, nothing takes {floor['empty_us']:.1f} us "
            f"and an empty kernel {floor['kernel_us']:.1f} us"
        )
    return [*aligned(rows), "", f"{note}.", ""]


def _decode(result: dict[str, Any]) -> list[str]:
    across = result["nodes"] > 1
    rows = [
        {"tokens": str(trip["tokens"])}
        | ({"rank_partials": str(trip["rank_partials"])} if across else {})
        | {"round trip us": f"{trip['us']:.1f}"}
        | _link(trip)
        | (_net(trip) if across else {})
        | _check(trip)
        for trip in result["round_trips"]
    ]
    how = ", replayed in a graph" if result["num_sms"] else ""
    where = f" of {result['nodes']} nodes" if across else ""
    return [
        *(_halves(result) if result["halves"] else []),
        *aligned(rows),
        "",
        f"A round trip is a dispatch to FP8 and a weighted combine on all ranks{where}{how}.",
        "Bytes are per rank.",
    ]


def peak(rows: list[int]) -> float:
    """The fullest rank's rows, as a multiple of the mean."""
    return max(rows) * len(rows) / sum(rows)


def load_line(result: dict[str, Any]) -> str:
    balance = result["balance"]
    across = f" ({balance['replicas_across_nodes']} from another node)" if result["nodes"] > 1 else ""
    return (
        f"Load: the fullest rank has {peak(balance['rows_before']):.2f} x the mean, and "
        f"{peak(balance['rows_after']):.2f} x with spare_experts={result['spare_experts']}. "
        f"Replicas: {balance['replicas']}{across}."
    )


def _balance(result: dict[str, Any]) -> list[str]:
    if not (balance := result["balance"]):
        return []
    names = {
        "plain_us": "dispatch bf16 by expert",
        "balanced_us": "balanced",
        "planned_ahead_us": "the same rows, planned ahead",
        "replicate_us": f"replicate {result['expert_bytes'] / 1e6:.1f} MB an expert",
    }
    rows = [{"operation": name, "us": f"{balance[key]:.0f}"} for key, name in names.items() if balance[key]]
    return ["", load_line(result), "", *aligned(rows), ""]


def batch_line(result: dict[str, Any]) -> str:
    return (
        f"{result['tokens']} tokens a rank, hidden {result['hidden']}, {result['experts']} experts, "
        f"top-{result['topk']}, {result['routing']} routing"
    )


def ranks_line(result: dict[str, Any]) -> str:
    where = (
        f"{result['ranks']} ranks {'sharing' if result['ranks_share_a_gpu'] else 'on'} {result['hardware']}"
    )
    return where + (f", {result['num_sms']} SMs each" if result["num_sms"] else "")


def table(result: dict[str, Any]) -> str:
    head = f"{ranks_line(result)}; window {result['window_bytes'] / 1e6:.1f} MB a rank"
    if result["link_delay"]:
        head += f"; link delay {result['link_delay']:g} us"
    if result["decode"]:
        body = _decode(result)
    else:
        body = [*aligned([_cells(each, result) for each in result["operations"]]), "", *_notes(result)]
        body += _balance(result)
    check = (
        "Every result matches plain torch, bit for bit." if result["verified"] else "SOME RESULTS ARE WRONG."
    )
    return "\n".join([head, batch_line(result), "", *body, check])
