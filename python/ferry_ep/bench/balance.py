"""The part of the benchmark that `--spare-experts` adds: a balanced dispatch is checked, then timed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import Dispatched, Exchange, _group
from .inputs import Inputs, make_inputs
from .loads import Planner
from .session import Session, on_all_ranks


def _same_rows(got: Dispatched, want: Dispatched) -> bool:
    return all(torch.equal(getattr(got, name), getattr(want, name)) for name in ("x", "weights", "counts"))


def _sums_as_unbalanced(exchange: Exchange, got: Dispatched, inputs: Inputs) -> bool:
    """Each expert multiplies its rows by its own number, which its replicas get from `replicate`."""

    def factor(experts: torch.Tensor) -> torch.Tensor:
        return (1 + experts % 61 / 64).bfloat16()[:, None]

    own = factor(torch.tensor(exchange.local_experts, dtype=torch.int64, device=got.x.device))
    factors = torch.cat([own, exchange.replicate(own, got.route)]).repeat_interleave(got.counts.long(), 0)
    out = exchange.combine(got.x * factors, got.route, inputs.weights, round_once=True)
    total = torch.zeros_like(inputs.x, dtype=torch.float32)
    for ids, weights in zip(inputs.topk_idx.T, inputs.weights.T, strict=True):
        total += inputs.x * factor(ids) * weights[:, None]
    return torch.equal(out, total.bfloat16())


def measure(session: Session, plain: Exchange) -> dict[str, Any]:
    """`plain` is an exchange without spare slots."""
    options = session.options
    inputs = make_inputs(options, session.rank, session.device)
    planner = Planner(options, options.spare_experts, options.expert_bytes, plain.nodes)
    slot_ids = planner.routing(session.rank).to(session.device)

    def time(call: Callable[[], object]) -> float:
        return round(session.time(call, options.calls, options.runs), 1)

    # The same rows take the same way here as in the balanced exchange, but nothing is planned.
    by_slots = dataclasses.replace(session, options=dataclasses.replace(options, experts=planner.slots))
    with (
        by_slots.exchange(options.num_sms) as planned,
        session.exchange(options.num_sms, balanced=True) as ex,
    ):
        got = ex.dispatch(inputs.x, inputs.topk_idx, inputs.weights)
        verified = _same_rows(got, planned.dispatch(inputs.x, slot_ids, inputs.weights))
        verified &= _sums_as_unbalanced(ex, got, inputs)
        weight = inputs.x.new_zeros(options.expert_bytes, dtype=torch.uint8).expand(len(ex.local_experts), -1)
        times = {
            "plain_us": time(lambda: plain.dispatch(inputs.x, inputs.topk_idx, inputs.weights)),
            "balanced_us": time(lambda: ex.dispatch(inputs.x, inputs.topk_idx, inputs.weights)),
            "planned_ahead_us": time(lambda: planned.dispatch(inputs.x, slot_ids, inputs.weights)),
            "replicate_us": time(lambda: ex.replicate(weight, got.route)) if options.expert_bytes else None,
        }
    rows = _group.adapt(None).all_gather(len(got.x))
    return planner.summary(rows) | times | {"verified": on_all_ranks(verified)}
