"""Formats ranks and byte counts for the report and its problems."""

import itertools
from collections.abc import Iterable

PAIR_KINDS = {False: "within a node", True: "across nodes"}


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1", or "ranks 0-7, 9"."""
    ordered = sorted(ranks)
    groups = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in groups]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def format_bytes(count: int | None) -> str:
    if count is None:
        return "unlimited"
    units = (("GiB", 30), ("MiB", 20), ("KiB", 10))
    return next(
        (f"{count / (1 << shift):.4g} {unit}" for unit, shift in units if count >> shift), f"{count} bytes"
    )
