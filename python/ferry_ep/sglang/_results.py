"""Hooks that keep the results of a failed step from a later step, a client and a server that decodes.

Each stage of a pipeline has its own exchange, and its host does not wait for its step. So a flag on the
device travels with the hidden states and the sampled tokens, and each stage passes on what it has heard.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_buffer

import ferry_ep

from .._engines import OtherStages
from .._watched import any_failed, raise_failures
from ._seams import PIPELINE

_KEY: Final = "ferry_failed"
_USES_OF_RESULTS: Final = (
    "torch.cuda.CUDAGraph.replay",
    "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output",
    "sglang.srt.disaggregation.prefill.SchedulerDisaggregationPrefillMixin._send_kv",
)


def hooks() -> list[tuple[str, Callable[..., Any], Any]]:
    return [
        *((target, _check, HookType.BEFORE) for target in _USES_OF_RESULTS),
        (f"{PIPELINE}._pp_send_dict_to_next_stage", _send_with_flag, HookType.AROUND),
        (f"{PIPELINE}._pp_recv_typed_dict", _take_flag, HookType.AFTER),
    ]


def _heard() -> dict[torch.device, OtherStages]:
    """It is empty until a flag has come."""
    heard: dict[torch.device, OtherStages] = get_buffer("ferry_other_stages", dict)
    return heard


def _check(*args: object, **kwargs: object) -> None:
    raise_failures()
    if any(stages.failed for stages in _heard().values()):
        raise ferry_ep.Error(
            "the all-to-all of another pipeline stage has failed; see its log, and restart the server"
        )


def _send_with_flag(
    send: Callable[..., Any],
    scheduler: Any,
    tensor_dict: dict[str, Any],
    async_send: bool = True,
    msg_type: str = "default",
    ready_event: Any = None,
) -> Any:
    with scheduler.pp_comm_stream_ctx:
        if ready_event is not None:
            scheduler.device_module.current_stream().wait_event(ready_event)
        flags = [
            each for each in (any_failed(), *(each.flag for each in _heard().values())) if each is not None
        ]
        if flags:
            # Each rank of this group sends one entry, as it does of the hidden states, and all get them all.
            entries = torch.stack(flags).any().expand(scheduler.attn_tp_group.world_size)
            tensor_dict = tensor_dict | {_KEY: entries.to(torch.int32)}
    return send(scheduler, tensor_dict, async_send, msg_type, ready_event)


def _take_flag(received: tuple[dict[str, Any], Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    tensors, _ = received
    if (entries := tensors.pop(_KEY, None)) is None:
        return received
    with scheduler.pp_comm_stream_ctx:
        if entries.device not in (heard := _heard()):
            heard[entries.device] = OtherStages(entries.device)
        heard[entries.device].note(entries.any())
        # Whatever uses the tensors waits for this event, and so the host has the flag before their results.
        return tensors, scheduler._pp_record_comm_event()
