"""Measures the bandwidth between pairs of ranks, on a real exchange."""

import statistics
from collections.abc import Sequence
from typing import Any, Final

import torch

from .. import Exchange
from ..bench.inputs import make_inputs
from ..bench.session import Session

_MAX_RANKS_FOR_ALL_PAIRS: Final = 16


def choose_pairs(nodes: Sequence[int]) -> list[tuple[int, int]]:
    """All ordered pairs, or in a large group two rings, which use each rank's link and NIC both ways."""
    ranks = range(len(nodes))
    if len(nodes) <= _MAX_RANKS_FOR_ALL_PAIRS:
        return [(source, target) for source in ranks for target in ranks if source != target]
    members = [[rank for rank in ranks if nodes[rank] == node] for node in range(max(nodes) + 1)]
    pairs = set()
    for here, there in zip(members, members[1:] + members[:1], strict=True):
        pairs |= set(zip(here, here[1:] + here[:1], strict=True))
        pairs |= {(here[i % len(here)], there[i % len(there)]) for i in range(max(len(here), len(there)))}
    return sorted((source, target) for source, target in pairs if source != target)


class PairTimer:
    def __init__(self, session: Session, exchange: Exchange) -> None:
        self._session, self._exchange = session, exchange
        self._rows = self._rows_of(session.rank)

    def _rows_of(self, rank: int) -> torch.Tensor:
        return make_inputs(self._session.options, rank, self._session.device).x

    def run(self, source: int, target: int) -> dict[str, Any] | None:
        """Collective: only `source` has tokens, and all go to `target`, which alone returns a result."""
        session, exchange, options = self._session, self._exchange, self._session.options
        x = self._rows if session.rank == source else self._rows[:0]
        ids = torch.full((len(x), options.topk), -1, device=session.device)
        ids[:, 0] = target * options.experts_per_rank
        first = exchange.dispatch(x, ids, layout="rank")
        last = [first]

        def repeat() -> None:
            last[:] = [exchange.dispatch(x, route=first.route)]

        # The median is taken because the first run may wait for a rank that still verifies the last pair.
        microseconds = statistics.median(session.clock(repeat, options.calls) for _ in range(options.runs))
        exchange.synchronize()
        if session.rank != target:
            return None
        sent = self._rows_of(source)
        return {
            "source": source,
            "target": target,
            "across_nodes": exchange.nodes[source] != exchange.nodes[target],
            "gb_per_s": round(sent.nbytes * options.calls / microseconds / 1e3, 3),
            "verified": torch.equal(first.x, sent) and torch.equal(last[0].x, sent),
        }
