"""The ranks' loads with and without balancing, for `ferry bench` and `ferry plan`. It needs no exchange."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from .inputs import make_routing
from .options import Workload, given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--spare-experts", type=int, metavar="N", help="balances with so many spare slots; try --routing zipf"
    )
    add("--expert-bytes", type=int, metavar="B", help="an expert's size; leaves out replicas that do not pay")


def resolve(arguments: argparse.Namespace, experts: int, ranks: int) -> dict[str, int]:
    values = {name: given(arguments, name, 0, 0, 1 << 40) for name in ("spare_experts", "expert_bytes")}
    if values["spare_experts"]:
        _native.Balancing(experts, *values.values()).slots(ranks)
    elif values["expert_bytes"]:
        raise ValueError(f"--expert-bytes is {values['expert_bytes']}; pass it with --spare-experts")
    return values


class Planner:
    """Makes the plan that an exchange would, for the routings of all ranks."""

    def __init__(
        self, options: Workload, spare_experts: int, expert_bytes: int, nodes: Sequence[int]
    ) -> None:
        self._options, self._nodes = options, nodes
        balancing = _native.Balancing(options.experts, spare_experts, expert_bytes)
        self.slots = balancing.slots(options.ranks)
        self._native = _native.BalanceEstimate(balancing, nodes, options.hidden, options.topk)
        self._before = torch.zeros(options.ranks, dtype=torch.int64)
        for rank in range(options.ranks):
            self._native.count(rank, ids := make_routing(options, rank))
            self._before += (ids.flatten() // options.experts_per_rank).bincount(minlength=options.ranks)

    def routing(self, rank: int) -> torch.Tensor:
        """By slots."""
        self._native.assign(rank, ids := make_routing(self._options, rank))
        return ids

    def rows_from(self, routing: torch.Tensor) -> torch.Tensor:
        """How many top-k entries of a routing by slots go to each rank."""
        ranks = self._options.ranks
        return (routing.flatten() // (self.slots // ranks)).bincount(minlength=ranks)

    def summary(self, rows_after: list[int]) -> dict[str, Any]:
        """Call it after `routing`."""
        options, nodes = self._options, self._nodes
        moves = [
            (owner, rank)
            for slot, expert in enumerate(self._native.slot_experts())
            if expert >= 0
            and (owner := expert // options.experts_per_rank) != (rank := slot * options.ranks // self.slots)
        ]
        return {
            "rows_before": self._before.tolist(),
            "rows_after": rows_after,
            "replicas": len(moves),
            "replicas_across_nodes": sum(nodes[owner] != nodes[rank] for owner, rank in moves),
        }
