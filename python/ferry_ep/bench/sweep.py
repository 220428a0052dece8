"""What `--plot` draws: times for a range of batch sizes, and the rows that each rank sends to each."""

import dataclasses
from typing import Any, Final

import torch
import torch.distributed as dist

from .. import Exchange
from .baseline import Baseline
from .inputs import Inputs, make_inputs, make_routing
from .session import Session, on_all_ranks
from .verify import Verifier

_STEP: Final = 4


def sizes(tokens: int) -> list[int]:
    """Powers of the step, and then `tokens`."""
    return [*(_STEP**power for power in range(tokens.bit_length()) if _STEP**power < tokens), tokens]


def verified(plot_data: dict[str, Any] | None) -> bool:
    return plot_data is None or all(point["verified"] for point in plot_data["times"])


def calls(session: Session, exchange: Exchange, baseline: Baseline | None) -> dict[str, Any]:
    """A BF16 dispatch and a weighted combine by expert, each checked and timed."""
    batches, times = sizes(session.options.tokens), []
    for step, tokens in enumerate(batches, 1):
        session.print_progress(step, len(batches), f"for the plot: {tokens} tokens")
        times += _time_calls(session, exchange, baseline, tokens)
    return {"times": times, **_traffic(session, exchange)}


def round_trips(
    session: Session, exchange: Exchange, baseline: Baseline | None, trips: list[dict[str, Any]]
) -> dict[str, Any]:
    """The round trips that `--decode` has timed, with the baseline's time for each."""
    times = []
    for trip in trips:
        baseline_us = None
        if baseline and not trip["rank_partials"]:
            baseline_us = _time_baseline_trip(session, baseline, _inputs(session, trip["tokens"]))
        name = "round trip, rank partials" if trip["rank_partials"] else "round trip"
        times.append(_point(name, trip["tokens"], trip["us"], baseline_us, trip["verified"]))
    return {"times": times, **_traffic(session, exchange)}


def _point(name: str, tokens: int, us: float, baseline_us: float | None, correct: bool) -> dict[str, Any]:
    baseline_us = baseline_us and round(baseline_us, 1)
    return {
        "name": name,
        "tokens": tokens,
        "us": round(us, 1),
        "baseline_us": baseline_us,
        "verified": correct,
    }


def _inputs(session: Session, tokens: int) -> Inputs:
    return make_inputs(dataclasses.replace(session.options, tokens=tokens), session.rank, session.device)


def _time_calls(
    session: Session, exchange: Exchange, baseline: Baseline | None, tokens: int
) -> list[dict[str, Any]]:
    options, inputs = session.options, _inputs(session, tokens)
    verifier = Verifier(dataclasses.replace(options, tokens=tokens), session.rank, session.device)
    routing = (inputs.topk_idx, inputs.weights)
    got = exchange.dispatch(inputs.x, *routing)
    y = verifier.run_experts(got)
    out = exchange.combine(y, got.route, got.weights)
    correct = [verifier.dispatch_by_expert(got), verifier.combine(out, inputs, True, exchange.nodes)]
    ours = [
        session.time(lambda: exchange.dispatch(inputs.x, *routing), options.calls, options.runs),
        session.time(lambda: exchange.combine(y, got.route, got.weights), options.calls, options.runs),
    ]
    theirs: list[float | None] = [None, None]
    if baseline:
        plan = baseline.dispatch([], *routing, True)[1]
        theirs = [
            session.time_baseline(lambda: baseline.dispatch([inputs.x], *routing, True)),
            session.time_baseline(lambda: baseline.combine(y, plan)),
        ]
    return [
        _point(name, tokens, us, baseline_us, on_all_ranks(condition))
        for name, us, baseline_us, condition in zip(
            ("dispatch", "combine"), ours, theirs, correct, strict=True
        )
    ]


def _time_baseline_trip(session: Session, baseline: Baseline, inputs: Inputs) -> float:
    routing = (inputs.topk_idx, inputs.weights)
    (y,), _ = baseline.dispatch([inputs.x], *routing, True)
    return session.time_baseline(
        lambda: baseline.combine(y, baseline.dispatch(inputs.matrices("bf16 to fp8"), *routing, True)[1])
    )


def _traffic(session: Session, exchange: Exchange) -> dict[str, Any]:
    """`rows[source][rank]` counts a token once for each rank that takes it."""
    options = session.options
    owners = make_routing(options, session.rank) // options.experts_per_rank
    is_token_in_rank = torch.zeros(options.tokens, options.ranks, dtype=torch.bool).scatter_(1, owners, True)
    rows: list[Any] = [None] * options.ranks
    dist.all_gather_object(rows, is_token_in_rank.sum(0).tolist())
    return {"rows": rows, "nodes": list(exchange.nodes)}
