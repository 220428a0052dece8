"""Times a call's local passes apart. They fill the GPU's memory bandwidth, so ranks that share one wait."""

import statistics
from collections.abc import Callable
from typing import Any, Final

import torch
import torch.distributed as dist

from .. import Exchange
from .session import Session, reduce

_HEAD_START_CYCLES: Final = 2_000_000


def microseconds(session: Session, exchange: Exchange, call: Callable[[], object]) -> float:
    """For one call, on the rank whose passes begin first. It is 0 if no rank has any."""
    options, times = session.options, []
    no_rows = torch.empty(0, options.hidden, dtype=torch.bfloat16, device=session.device)
    no_ids = torch.empty(0, options.topk, dtype=torch.int64, device=session.device)
    for _ in range(options.calls):
        before = exchange.stats()["local_pass_ns"]
        dist.barrier()
        # The hosts get ahead of the GPU, and an empty call lets the ranks begin together.
        if session.on_gpu:
            torch.cuda._sleep(_HEAD_START_CYCLES)
        exchange.dispatch(no_rows, no_ids, capacity=0)
        call()
        times.append(reduce(exchange.stats()["local_pass_ns"] - before, dist.ReduceOp.MAX))
    return statistics.median(times) / 1e3


def add_time_alone(
    session: Session, result: dict[str, Any], exchange: Exchange, call: Callable[[], object]
) -> None:
    """In `call`, rank 0 has the passes of the operation behind `result`, and the other ranks have none."""
    if not result["pass_us"]:
        return
    alone = microseconds(session, exchange, call)
    result["pass_alone_us"] = round(alone, 1)
    result["own_gpu_us"] = round(result["us"] - result["pass_us"] + alone, 1)
