"""Checks the places where the back end meets SGLang's internals."""

import inspect
import pkgutil
from types import CodeType
from typing import Any, Final

from .._engines import Engine

SGLANG: Final = Engine("SGLang", "1.0.1")
DEEPEP: Final = "sglang.srt.layers.moe.token_dispatcher.deepep"
PIPELINE: Final = "sglang.srt.managers.scheduler_pp_mixin.SchedulerPPMixin"
_OVERLAP: Final = "sglang.srt.batch_overlap"
_RECORDER: Final = "sglang.srt.eplb.expert_distribution.ExpertDistributionRecorder"

# What the back end makes or calls, and the parameters or fields that it expects of each.
_PARAMETERS: Final = {
    f"{DEEPEP}.DeepEPNormalDispatchOutput": "hidden_states hidden_states_scale topk_ids topk_weights "
    "num_recv_tokens_per_expert",
    f"{DEEPEP}.DeepEPLLDispatchOutput": "hidden_states hidden_states_scale topk_ids topk_weights masked_m "
    "expected_m per_token_scale",
    f"{DEEPEP}.DeepEPNormalCombineInput": "hidden_states topk_ids topk_weights",
    f"{DEEPEP}.DeepEPLLCombineInput": "hidden_states topk_ids topk_weights",
    f"{DEEPEP}._quantize_per_token_nvfp4": "hidden_states",
    f"{_OVERLAP}.single_batch_overlap.CombineOverlapArgs": "overlap stream wait_event num_sms signal block_m "
    "threshold",
    f"{_RECORDER}.on_deepep_dispatch_low_latency": "self local_physical_count_of_layer",
    f"{_RECORDER}.on_deepep_dispatch_normal": "self local_physical_count_of_layer num_tokens_per_rank "
    "num_tokens_per_rdma_rank num_tokens_per_expert",
}
_PIPELINE_PARAMETERS: Final = {
    f"{PIPELINE}._pp_send_dict_to_next_stage": "self tensor_dict async_send msg_type ready_event",
    f"{PIPELINE}._pp_recv_typed_dict": "self expected_kind all_gather_group",
    f"{PIPELINE}._pp_record_comm_event": "self",
}
# Functions that must still use a name that the back end replaces, or SGLang would run DeepEP after all.
_USES: Final = {
    "sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher": "MaybeTboDeepEPDispatcher",
    f"{_OVERLAP}.two_batch_overlap.MaybeTboDeepEPDispatcher.__init__": "DeepEPDispatcher",
    "sglang.srt.elastic_ep.elastic_ep.maybe_rebalance_after_rank_fault": "poll_faults",
}


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if inspect.iscode(each)))


def _check_parameters(parameters: dict[str, str]) -> None:
    for path, expected in parameters.items():
        if (found := _parameters(pkgutil.resolve_name(path))) != expected.split():
            raise SGLANG.moved(f"{path} takes {', '.join(found)}")


def check_pipeline() -> None:
    _check_parameters(_PIPELINE_PARAMETERS)


def check(dispatcher: type) -> None:
    """`dispatcher` must be able to take the place of SGLang's `DeepEPDispatcher`."""
    _check_parameters(_PARAMETERS)
    for path, name in _USES.items():
        if name not in _names_in(inspect.unwrap(pkgutil.resolve_name(path)).__code__):
            raise SGLANG.moved(f"{path} does not use {name}")
    for name, theirs in vars(pkgutil.resolve_name(f"{DEEPEP}.DeepEPDispatcher")).items():
        if name.startswith("_") and name != "__init__":
            continue
        if not hasattr(dispatcher, name):
            raise SGLANG.moved(f"DeepEPDispatcher has a new member, {name}")
        if callable(theirs) and _parameters(theirs) != _parameters(getattr(dispatcher, name)):
            raise SGLANG.moved(f"DeepEPDispatcher.{name} takes {', '.join(_parameters(theirs))}")
