"""Sends enough on each path to go round every ring buffer, and checks the bytes.

A path that only fails once its memory is used again would pass a short test. Each call has new contents, so
that a row left from an earlier one counts as wrong.
"""

from collections.abc import Sequence
from typing import Final

import torch

from .. import Exchange
from ..bench.session import Session

# A round trip is two messages each way, and the tags of the writes count messages up to 1,024.
_SMALL_CALLS_ACROSS_NODES: Final = 520
_SMALL_CALLS_IN_A_NODE: Final = 16
_SMALL_TOKENS: Final = 4
# A prime, so that the rows never repeat at a ring's length.
_DISTINCT_ROWS: Final = 251


def choose_targets(nodes: Sequence[int], rank: int) -> list[int]:
    """Each other rank of the node, and a rank of each other node. The list is equally long on all ranks."""
    members = [
        [each for each, theirs in enumerate(nodes) if theirs == node] for node in range(max(nodes) + 1)
    ]
    here = members[nodes[rank]]
    index = here.index(rank)
    others = members[nodes[rank] + 1 :] + members[: nodes[rank]]
    within = [here[(index + step) % len(here)] for step in range(1, max(map(len, members)))]
    return within + [there[index % len(there)] for there in others] or [rank]


class RingCheck:
    def __init__(self, session: Session, exchange: Exchange) -> None:
        self._session, self._exchange = session, exchange
        self._calls = 0
        self.targets = choose_targets(exchange.nodes, session.rank)
        rows = torch.arange(_DISTINCT_ROWS, device=session.device)[:, None]
        columns = torch.arange(session.options.hidden, device=session.device)
        # BF16 holds these exactly.
        self._table = ((rows + columns * columns) % _DISTINCT_ROWS + 1).bfloat16()

    def large_batch(self, target: int) -> bool:
        """Collective. Sends more than the whole window holds to `target` and back."""
        tokens = self._exchange.window_bytes // self._table[0].nbytes + 1
        return bool(self._round_trip(target, tokens, None))

    def small_batches(self) -> list[int]:
        """Collective. Sends many small batches to the targets in turn. Returns those with wrong rows."""
        calls = _SMALL_CALLS_ACROSS_NODES if max(self._exchange.nodes) > 0 else _SMALL_CALLS_IN_A_NODE
        capacity = _SMALL_TOKENS * self._session.options.ranks
        targets = [self.targets[call % len(self.targets)] for call in range(max(calls, len(self.targets)))]
        right = torch.stack(
            [self._round_trip(target, _SMALL_TOKENS, capacity) for target in targets]
        ).tolist()
        return sorted({target for target, correct in zip(targets, right, strict=True) if not correct})

    def _round_trip(self, target: int, tokens: int, capacity: int | None) -> torch.Tensor:
        """Returns whether the rows came back as they left, without waiting for the device."""
        session, options = self._session, self._session.options
        self._calls += 1
        numbers = torch.arange(tokens, device=session.device) + self._calls + 97 * session.rank
        x = self._table[numbers % _DISTINCT_ROWS]
        ids = torch.full((tokens, options.topk), -1, device=session.device)
        ids[:, 0] = target * options.experts_per_rank
        got = self._exchange.dispatch(x, ids, capacity=capacity)
        return (self._exchange.combine(got.x, got.route) == x).all()
