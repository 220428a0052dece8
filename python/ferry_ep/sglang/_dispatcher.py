"""Takes the place of SGLang's `DeepEPDispatcher`. Each MoE layer has one for each micro-batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPPDispatchHooks, _deepep_precompile_tp_barrier
from sglang.srt.layers.moe.utils import DeepEPMode
from sglang.srt.runtime_context import get_device

from ._connection import Shape, check_elastic, connections, is_elastic
from ._decode import Decode
from ._mode import Mode, Receive
from ._prefill import Prefill


class FerryDispatcher(BaseDispatcher):
    expert_mask_gpu = None  # Only AMD's runner has one.
    _mode: Mode  # That of the last dispatch.
    _receive: Receive  # Between the halves of a call.

    def __init__(
        self,
        group: dist.ProcessGroup,
        router_topk: int,
        permute_fusion: bool,
        num_experts: int,
        num_local_experts: int,
        hidden_size: int,
        params_dtype: torch.dtype,
        deepep_mode: DeepEPMode = DeepEPMode.AUTO,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        runner_backend: Any = None,
    ) -> None:
        super().__init__()
        if num_local_experts * group.size() != num_experts:
            raise ValueError(
                f"each of {group.size()} ranks holds {num_local_experts} of {num_experts} experts; Ferry "
                "needs each expert on one rank, so pass an --ep-size equal to --tp-size"
            )
        self.deepep_mode, self.runner_backend = deepep_mode, runner_backend
        self._shape = Shape(group, num_experts, hidden_size, router_topk, deepep_mode)
        if is_elastic():
            check_elastic(self._shape)
        self._prefill = Prefill(self._shape, runner_backend)
        self._decode = Decode(self._shape, runner_backend)
        self._between_halves = DeepEPPDispatchHooks()

    def dispatch(self, hidden_states: torch.Tensor, topk_output: Any) -> Any:
        self._start_dispatch(hidden_states, topk_output, overlap=bool(self._between_halves.hook_dict))
        self._between_halves(self)
        return self._finish()

    def dispatch_a(self, hidden_states: torch.Tensor, topk_output: Any) -> None:
        self._start_dispatch(hidden_states, topk_output, overlap=True)

    def combine(self, combine_input: Any) -> Any:
        self._start_combine(combine_input, overlap=False)
        return self._finish()

    def combine_a(self, combine_input: Any) -> None:
        self._start_combine(combine_input, overlap=True)

    def _finish(self) -> Any:
        receive = self._receive
        del self._receive  # It holds the inputs.
        return receive()

    dispatch_b = combine_b = _finish

    def _start_dispatch(self, x: torch.Tensor, topk_output: Any, overlap: bool) -> None:
        _deepep_precompile_tp_barrier()
        normal = self.deepep_mode.resolve(get_is_extend_in_batch()).is_normal()
        self._mode = self._prefill if normal else self._decode
        self._receive = self._mode.dispatch(x, topk_output.topk_ids, topk_output.topk_weights, overlap)

    def _start_combine(self, combine_input: Any, overlap: bool) -> None:
        _deepep_precompile_tp_barrier()
        y, _, weights = combine_input
        if self.overlap_args is not None and self._mode is self._decode:
            self._receive = self._decode.combine_beside_experts(
                y, weights, self.overlap_args, self.meta_overlap_args
            )
        else:
            self._receive = self._mode.combine(y, weights, overlap)

    def register_deepep_dispatch_hook(self, hook: Callable[[Any], None]) -> Any:
        return self._between_halves.register_hook(hook)

    def set_quant_config(self, quant_config: dict[str, Any]) -> None:
        super().set_quant_config(quant_config)
        self._prefill.set_quant_config(quant_config)
        self._decode.set_quant_config(quant_config)

    @property
    def prebuild_pending(self) -> bool:
        return self._shape not in connections()

    def prebuild(self) -> None:
        self._decode.connect(torch.device(get_device().device))
