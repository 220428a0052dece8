"""Times a call's local passes apart. They take the whole GPU, so ranks that share one take turns."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .. import Exchange
from .session import Session, reduce


def microseconds(session: Session, exchange: Exchange, call: Callable[[], object]) -> float:
    """For one call, on the rank whose passes begin first. It is 0 if no rank has any."""
    calls = session.options.calls
    dist.barrier()
    call()
    before = exchange.stats()["local_pass_ns"]
    dist.barrier()
    for _ in range(calls):
        call()
    return reduce(exchange.stats()["local_pass_ns"] - before, dist.ReduceOp.MAX) / calls / 1e3


def add_time_alone(
    session: Session, result: dict[str, Any], exchange: Exchange, call: Callable[[], object]
) -> None:
    """In `call`, rank 0 has the passes of the operation behind `result`, and the other ranks have none."""
    if not result["pass_us"]:
        return
    alone = microseconds(session, exchange, call)
    result["pass_alone_us"] = round(alone, 1)
    result["own_gpu_us"] = round(result["us"] - result["pass_us"] + alone, 1)
