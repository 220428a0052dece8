"""The exchanges of this process, which all layers share, and their part in SGLang's fault handling."""

from typing import Final, NamedTuple

import torch
import torch.distributed as dist
from sglang.srt.elastic_ep.elastic_ep import ElasticEPStateManager
from sglang.srt.environ import envs
from sglang.srt.layers.moe.utils import DeepEPMode
from sglang.srt.runtime_context import get_buffer, get_exec, get_parallel

import ferry_ep

from .._engines import PREFILL_TOKENS, default_timeout
from .._watched import watch

_REMEDY: Final = (
    "Look for the first error in the ranks' logs, and restart the server. FERRY_TIMEOUT sets the timeout, "
    "and with --elastic-ep-backend a server carries on without a dead rank"
)


class Shape(NamedTuple):
    """Layers of one shape share an exchange. A draft model may have another."""

    group: dist.ProcessGroup
    num_experts: int
    hidden: int
    topk: int
    mode: DeepEPMode


class Connection(NamedTuple):
    exchange: ferry_ep.Exchange
    recovery: ferry_ep.Recovery | None  # With elastic expert parallelism, all calls go through it.


def connections() -> dict[Shape, Connection]:
    known: dict[Shape, Connection] = get_buffer("ferry_connections", dict)
    return known


def max_decode_tokens() -> int:
    return int(envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get())


def is_elastic() -> bool:
    return get_exec().moe.elastic_ep_backend is not None


def check_elastic(shape: Shape) -> None:
    """Refuses, before the weights load, what an exchange cannot do under `--elastic-ep-backend`."""
    if not shape.mode.is_low_latency():
        raise ValueError(
            f"--deepep-mode is {shape.mode.value}, but Ferry can repeat only low-latency calls after a "
            "fault; with --elastic-ep-backend, pass low_latency"
        )
    if get_exec().moe.is_ep_joiner or (get_parallel().max_ep_size or 0) > shape.group.size():
        raise ValueError(
            "ranks cannot join a server that runs on Ferry; leave out --max-ep-size and "
            "--elastic-ep-join-mode"
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _open(shape: Shape, device: torch.device, round_once: bool) -> None:
    sizes = shape.num_experts, shape.hidden, shape.topk
    prefill_bytes = ferry_ep.window_bytes_for(shape.group.size(), *sizes, PREFILL_TOKENS)
    exchange = ferry_ep.Exchange(
        shape.group,
        *sizes,
        max_decode_tokens() if shape.mode.enable_low_latency() else PREFILL_TOKENS,
        device,
        timeout=default_timeout(),
        window_bytes=prefill_bytes if shape.mode.enable_normal() else 0,
        grow=True,  # Some experts pad their rows, and some routers add a column.
        auto_exclude=is_elastic(),
        round_once=round_once or is_elastic(),
        large_batches=shape.mode.enable_normal(),
    )
    exchange.backend.set_remedy(_REMEDY)
    if not is_elastic():
        watch(exchange)
    connections()[shape] = Connection(exchange, ferry_ep.Recovery(exchange) if is_elastic() else None)


def connect(shape: Shape, device: torch.device, round_once: bool = False) -> Connection:
    """Collective, the first time for each shape. The last two arguments count only then."""
    if shape not in (known := connections()):
        _open(shape, device, round_once)
    return known[shape]


def report_faults() -> None:
    """Runs after each forward pass. SGLang then moves the experts of inactive ranks, and repeats the pass."""
    active = ElasticEPStateManager.instance().active_ranks
    for shape, (exchange, recovery) in connections().items():
        if recovery is None:
            continue
        ranks, rank = dist.get_process_group_ranks(shape.group), shape.group.rank()
        masks = torch.empty(len(ranks), dtype=torch.int32, device=exchange.status.device)
        if masks.is_cuda:  # Only a pass that has ended can name the rank that failed it.
            torch.cuda.current_stream().synchronize()
        recovery.query_masks(masks)
        failed = [ranks[index] for index, masked in enumerate(masks.tolist()) if masked]
        # A rank that the others have left out masks them all, but it is the one that failed.
        if rank in exchange.excluded or len(failed) == len(ranks) - 1 > 1:
            failed = [ranks[rank]]
        for each in failed:
            active[each] = 0
