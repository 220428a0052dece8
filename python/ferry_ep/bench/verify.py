"""Checks each call's result, bit for bit, against the same computation in plain torch."""

from collections.abc import Iterator, Sequence

import torch

from .. import Dispatched, Exchange
from .._ownership import local_experts
from .inputs import Inputs, make_inputs, through_fp8
from .options import Workload


def _same(got: torch.Tensor, want: torch.Tensor) -> bool:
    return torch.equal(got.view(torch.uint8), want.view(torch.uint8))


def _same_rows(
    got: Dispatched, rows: torch.Tensor | slice, sent: list[torch.Tensor], tokens: torch.Tensor
) -> bool:
    arrived = [matrix.view(torch.uint8) for matrix in (got.x, got.scales) if matrix is not None]
    return len(arrived) == len(sent) and all(
        _same(ours[rows], theirs[tokens]) for ours, theirs in zip(arrived, sent, strict=True)
    )


def _add(total: torch.Tensor, part: torch.Tensor, fp8: bool) -> torch.Tensor:
    """Adds a rank's or a node's sum as it travels. FP64 holds the result, so it is rounded once."""
    return (total + through_fp8(part.bfloat16())).float() if fp8 else total + part.bfloat16()


def _multiplier(owner: torch.Tensor) -> torch.Tensor:
    """Each expert or rank multiplies its rows by its own number, which exposes a row from a wrong one."""
    return (1 + owner % 61 / 64).bfloat16()[:, None]


class Verifier:
    """Holds one rank's `inputs`, and checks what the calls make of them."""

    def __init__(self, options: Workload, rank: int, device: torch.device) -> None:
        self._options, self._rank, self._device = options, rank, device
        self.inputs = make_inputs(options, rank, device)
        experts = local_experts(options.experts, options.ranks, rank)
        self._first, self._experts = experts.start, len(experts)

    def _sources(self) -> Iterator[tuple[Inputs, torch.Tensor]]:
        """Each rank's inputs, with its ids made local to this rank, or -1."""
        for source in range(self._options.ranks):
            inputs = make_inputs(self._options, source, self._device)
            local = inputs.topk_idx - self._first
            yield inputs, local.where((local >= 0) & (local < self._experts), -1)

    def dispatch_by_rank(self, got: Dispatched, row_format: str = "bf16") -> bool:
        if got.topk_idx is None or got.weights is None:
            return False
        start, correct = 0, True
        for inputs, local in self._sources():
            taken = (local >= 0).any(1)
            rows = slice(start, start := start + int(taken.sum()))
            correct &= _same_rows(got, rows, inputs.matrices(row_format), taken)
            correct &= _same(got.topk_idx[rows], local[taken])
            correct &= _same(got.weights[rows], inputs.weights.where(local >= 0, 0)[taken])
        return correct and start == len(got.x)

    def dispatch_by_expert(self, got: Dispatched, row_format: str = "bf16") -> bool:
        experts = torch.cat([local[local >= 0] for _, local in self._sources()])
        if len(experts) != len(got.x) or got.weights is None:
            return False
        correct = torch.equal(got.counts, experts.bincount(minlength=self._experts).int())
        rows, start = experts.argsort(stable=True).argsort(), 0
        for inputs, local in self._sources():
            tokens, columns = (local >= 0).nonzero(as_tuple=True)
            theirs = rows[start : (start := start + len(tokens))]
            correct &= _same_rows(got, theirs, inputs.matrices(row_format), tokens)
            correct &= _same(got.weights[theirs], inputs.weights[tokens, columns])
        return correct

    def run_experts(self, got: Dispatched) -> torch.Tensor:
        if got.topk_idx is not None:
            return got.x * _multiplier(torch.tensor([self._rank], device=self._device))
        experts = torch.arange(self._experts, device=self._device) + self._first
        return got.x * _multiplier(experts.repeat_interleave(got.counts.long()))

    def round_trip(self, exchange: Exchange) -> tuple[Dispatched, torch.Tensor, dict[str, bool]]:
        """Runs by expert. Returns the rows, the experts' output, and whether each call was right."""
        got = exchange.dispatch(self.inputs.x, self.inputs.topk_idx, self.inputs.weights)
        out = exchange.combine(y := self.run_experts(got), got.route, got.weights)
        exchange.synchronize()
        return (
            got,
            y,
            {"dispatch": self.dispatch_by_expert(got), "combine": self.combine(out, True, exchange.nodes)},
        )

    def combine(self, out: torch.Tensor, by_expert: bool, nodes: Sequence[int], fp8: bool = False) -> bool:
        total = torch.zeros_like(self.inputs.x, dtype=torch.float32)
        for node in sorted(set(nodes)):
            node_sum = torch.zeros_like(total)
            for rank in (rank for rank, node_of_rank in enumerate(nodes) if node_of_rank == node):
                node_sum = _add(node_sum, self._partial(rank, by_expert), fp8)
            total = _add(total, node_sum, fp8 and max(nodes) > 0)
        return _same(out, total.bfloat16())

    def _partial(self, rank: int, by_expert: bool) -> torch.Tensor:
        inputs, partial = self.inputs, torch.zeros_like(self.inputs.x, dtype=torch.float32)
        chosen = inputs.topk_idx // self._options.experts_per_rank == rank
        if by_expert:
            for column, here in enumerate(chosen.T):
                rows = inputs.x[here] * _multiplier(inputs.topk_idx[here, column])
                partial[here] += rows * inputs.weights[here, column, None]
        else:
            here = chosen.any(1)
            partial[here] += inputs.x[here] * _multiplier(torch.tensor([rank], device=self._device))
        return partial
