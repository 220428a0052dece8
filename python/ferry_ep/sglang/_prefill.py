"""SGLang's normal mode: a row for each token, which its runners permute and weight themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPNormalDispatchOutput
from sglang.srt.layers.moe.utils import DeepEPMode, get_deepep_config, is_tbo_enabled
from sglang.srt.runtime_context import get_buffer, get_exec
from sglang.srt.utils import load_json_config

from ._connection import connect
from ._mode import FP8_TYPES, Mode, Receive

_DEEP_GEMM_ALIGNMENT: Final = 128
_SMS_BESIDE_EXPERTS: Final = 20  # SGLang's default.


@dataclass(frozen=True)
class PrefillConfig:
    """Takes the place of `DeepEPConfig`, which needs DeepEP. Two-batch overlap keeps these SMs free."""

    num_sms: int | None  # None leaves the choice to Ferry.

    @classmethod
    def get_instance(cls) -> "PrefillConfig":
        config: PrefillConfig = get_buffer("ferry_prefill_config", cls._read)
        return config

    @classmethod
    def _read(cls) -> "PrefillConfig":
        if text := get_deepep_config():
            return cls(load_json_config(text)["normal_dispatch"]["num_sms"])
        return cls(_SMS_BESIDE_EXPERTS if is_tbo_enabled() else None)


def _beside_later_work(device: torch.device, call: Callable[[], Any]) -> Receive:
    """Returns a function that makes `call` on another stream, which waits only for what is queued now.

    A large batch moves no rows in a send half. And by the time that the host waits in this call, it has
    queued the work that the call runs beside.
    """
    streams = torch.get_device_module(device)
    inputs_ready = streams.Event()
    inputs_ready.record()

    def receive() -> Any:
        callers = streams.current_stream()
        own = get_buffer("ferry_stream", lambda: streams.Stream(priority=-1))
        own.wait_event(inputs_ready)
        with streams.stream(own):
            result = call()
        callers.wait_stream(own)
        for each in result if isinstance(result, tuple) else (result,):
            if isinstance(each, torch.Tensor) and each.is_cuda:
                each.record_stream(callers)
        return result

    return receive


class Prefill(Mode):
    dispatch_mode = DeepEPMode.NORMAL

    def dispatch(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, overlap: bool) -> Receive:
        exchange, deep_gemm = connect(self._shape, x.device).exchange, deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM
        options = self._fp8("row") if deep_gemm and self._dtype in FP8_TYPES else {}
        align = _DEEP_GEMM_ALIGNMENT if deep_gemm else 1

        def call() -> Any:
            sms = PrefillConfig.get_instance().num_sms
            got = exchange.dispatch(x, ids.long(), weights, layout="rank", num_sms=sms, **options)
            self._route, counts = got.route, got.counts.tolist()
            self._record(counts, ids)
            padded = [-(-count // align) * align for count in counts]
            return DeepEPNormalDispatchOutput(got.x, got.scales, got.topk_idx, got.weights, padded)

        return _beside_later_work(x.device, call) if overlap else call

    def combine(self, y: torch.Tensor, weights: torch.Tensor, overlap: bool) -> Receive:
        exchange, route = connect(self._shape, y.device).exchange, self._route
        del self._route

        def call() -> torch.Tensor:
            return exchange.combine(y, route, num_sms=PrefillConfig.get_instance().num_sms)

        return _beside_later_work(y.device, call) if overlap else call

    def _record(self, counts: list[int], ids: torch.Tensor) -> None:
        per_rank = per_expert = None
        if get_exec().moe.expert_distribution_recorder_mode == "per_token":  # No other mode reads these.
            chosen = (ids[..., None] == torch.arange(self._shape.num_experts, device=ids.device)).any(1)
            per_rank = chosen.unflatten(1, (self._shape.group.size(), len(counts))).any(2).sum(0)
            per_expert = chosen.sum(0)
        get_global_expert_distribution_recorder().on_deepep_dispatch_normal(
            counts,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=None,
            num_tokens_per_expert=per_expert,
        )
