"""What `--plot` draws: times for a range of batch sizes, and the rows that each rank sends to each."""

from collections.abc import Callable
from typing import Any, Final

from .. import Exchange, _group
from .baseline import Baseline
from .inputs import Inputs, make_routing
from .session import Session, on_all_ranks

_STEP: Final = 4


def sizes(tokens: int) -> list[int]:
    """Powers of the step, and then `tokens`."""
    return [*(_STEP**power for power in range(tokens.bit_length()) if _STEP**power < tokens), tokens]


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
            baseline_us = _time_baseline_trip(session, baseline, session.verifier(trip["tokens"]).inputs)
        name = "round trip, rank partials" if trip["rank_partials"] else "round trip"
        measured = {key: trip[key] for key in ("tokens", "us", "verified")}
        times.append({"name": name, **measured, "baseline_us": baseline_us})
    return {"times": times, **_traffic(session, exchange)}


def _time_calls(
    session: Session, exchange: Exchange, baseline: Baseline | None, tokens: int
) -> list[dict[str, Any]]:
    options, verifier = session.options, session.verifier(tokens)
    inputs, (got, y, correct) = verifier.inputs, verifier.round_trip(exchange)

    def point(name: str, call: Callable[[], object]) -> dict[str, Any]:
        us, verified = round(session.time(call, options.calls, options.runs), 1), on_all_ranks(correct[name])
        return {"name": name, "tokens": tokens, "us": us, "baseline_us": None, "verified": verified}

    dispatch = point("dispatch", lambda: exchange.dispatch(inputs.x, inputs.topk_idx, inputs.weights))
    combine = point("combine", lambda: exchange.combine(y, got.route, got.weights))
    if baseline:
        plan = baseline.dispatch([], inputs, True)[1]
        dispatch["baseline_us"] = session.time_baseline(lambda: baseline.dispatch([inputs.x], inputs, True))
        combine["baseline_us"] = session.time_baseline(lambda: baseline.combine(y, plan))
    return [dispatch, combine]


def _time_baseline_trip(session: Session, baseline: Baseline, inputs: Inputs) -> float:
    (y,), _ = baseline.dispatch([inputs.x], inputs, True)
    return session.time_baseline(
        lambda: baseline.combine(y, baseline.dispatch(inputs.matrices("bf16 to fp8"), inputs, True)[1])
    )


def _traffic(session: Session, exchange: Exchange) -> dict[str, Any]:
    """`rows[source][rank]` counts a token once for each rank that takes it."""
    sent = session.options.is_token_in_rank(make_routing(session.options, session.rank)).sum(0)
    return {"rows": _group.adapt(None).all_gather(sent.tolist()), "nodes": list(exchange.nodes)}
