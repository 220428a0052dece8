"""The benchmark's result as a table."""

from typing import Any


def _ratio(part: float, whole: float, digits: int) -> str:
    return f"{part / whole:.{digits}f}" if whole else "-"


def _cells(operation: dict[str, Any], result: dict[str, Any]) -> dict[str, str]:
    cells = {
        "operation": operation["name"],
        "us": f"{operation['us']:.0f}",
        "GB/s": f"{operation['gb_per_s']:.1f}",
        "link MB": f"{operation['link_bytes'] / 1e6:.2f}",
    }
    if network := result["network"]:
        sent = operation["net_bytes"]
        cells |= {
            "net MB": f"{sent / 1e6:.2f}",
            "/ least": _ratio(sent, operation["least_net_bytes"], 3),
            "writes": f"{operation['net_writes']:.1f}",
            "/ plain": _ratio(sent / operation["us"] / 1e3, network["plain_gb_per_s"], 2),
        }
    else:
        cells["/ least"] = _ratio(operation["link_bytes"], operation["least_link_bytes"], 3)
    baseline = operation["baseline_us"]
    return cells | {
        f"{result['baseline'] or 'baseline'} us": f"{baseline:.0f}" if baseline else "-",
        "speed-up": f"{baseline / operation['us']:.1f}x" if baseline else "-",
        "check": "ok" if operation["verified"] else "WRONG",
    }


def _notes(result: dict[str, Any]) -> list[str]:
    if not (network := result["network"]):
        return ["GB/s and link MB are per rank. The least is one row per token and remote rank."]
    return [
        f"{result['nodes']} nodes over {network['path']}.",
        f"Plain writes of one message each reach {network['plain_gb_per_s']:.2f} GB/s on the same rails.",
        "Rates, bytes and writes are per rank. The least is one row per token and remote node.",
    ]


def table(result: dict[str, Any]) -> str:
    where = (
        f"{result['ranks']} ranks {'sharing' if result['ranks_share_a_gpu'] else 'on'} {result['hardware']}"
    )
    if result["num_sms"]:
        where += f", {result['num_sms']} SMs each"
    operations = [_cells(operation, result) for operation in result["operations"]]
    rows = [list(operations[0]), *(list(cells.values()) for cells in operations)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
    return "\n".join(
        [
            f"{where}; window {result['window_bytes'] / 1e6:.1f} MB a rank",
            f"{result['tokens']} tokens a rank, hidden {result['hidden']}, {result['experts']} experts, "
            f"top-{result['topk']}, {result['routing']} routing",
            "",
            *lines,
            "",
            *_notes(result),
            "Every result matches plain torch, bit for bit."
            if result["verified"]
            else "SOME RESULTS ARE WRONG.",
        ]
    )
