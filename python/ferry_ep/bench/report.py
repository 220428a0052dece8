"""The benchmark's result as a table."""

from typing import Any


def _cells(operation: dict[str, Any]) -> list[str]:
    baseline, least = operation["baseline_us"], operation["least_link_bytes"]
    return [
        operation["name"],
        f"{operation['us']:.0f}",
        f"{operation['gb_per_s']:.1f}",
        f"{operation['link_bytes'] / 1e6:.2f}",
        f"{operation['link_bytes'] / least:.3f}" if least else "-",
        f"{baseline:.0f}" if baseline else "-",
        f"{baseline / operation['us']:.1f}x" if baseline else "-",
        "ok" if operation["verified"] else "WRONG",
    ]


def table(result: dict[str, Any]) -> str:
    where = (
        f"{result['ranks']} ranks {'sharing' if result['ranks_share_a_gpu'] else 'on'} {result['hardware']}"
    )
    if result["num_sms"]:
        where += f", {result['num_sms']} SMs each"
    baseline = f"{result['baseline'] or 'baseline'} us"
    rows = [["operation", "us", "GB/s", "link MB", "/ least", baseline, "speed-up", "check"]]
    rows += [_cells(operation) for operation in result["operations"]]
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
            "GB/s and link MB are per rank. The least is one row per token and remote rank.",
            "Every result matches plain torch, bit for bit."
            if result["verified"]
            else "SOME RESULTS ARE WRONG.",
        ]
    )
