"""One layer's dispatch and combine, which vLLM calls prepare and finalize.

Rows arrive in the rank layout. Its capacity is the tokens that all ranks have in this step, which vLLM has
agreed on already. So no call waits on the host or can overflow, and prefill and decode are the same code.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reductions
from vllm.v1.worker.ubatching import dbo_current_ubatch_id, dbo_enabled, dbo_maybe_run_recv_hook

import ferry_ep

from . import _quantization, _seams
from ._calls import Calls

# Up to here vLLM runs the shared experts beside the whole layer, if the back end does not offer to.
_SHARED_EXPERTS_STREAM_TOKENS: Final = 256
# These tune DeepEP, or follow from the other arguments.
_UNUSED: Final = {
    "do_cpu_sync",
    "do_expand",
    "dp_size",
    "expert_alignment",
    "num_topk",
    "rank_expert_offset",
    "use_fp8_dispatch",
}


_FORMATS: Final = mk.FusedMoEActivationFormat


def allow_unpadded_experts(
    is_supported: Callable[..., Any],
    cls: Any,
    moe_config: Any,
    weight_key: Any,
    activation_key: Any,
    activation_format: Any,
) -> Any:
    """Some experts, such as Marlin's, know no unused rows. They get what DeepEP's normal mode would give."""
    if activation_format is _FORMATS.PaddedStandard and cls.activation_format() is _FORMATS.Standard:
        like = dataclasses.replace(moe_config.moe_parallel_config, all2all_backend="deepep_high_throughput")
        if cls._supports_parallel_config(like):
            activation_format = _FORMATS.Standard
    return is_supported(cls, moe_config, weight_key, activation_key, activation_format)


@_seams.overriding(
    "post_init_setup",
    "allocate_fused_expert_output",
    "supports_async",
    "prepare",
    "prepare_async",
    "finalize",
    "finalize_async",
)
class FerryPrepareAndFinalize(mk.FusedMoEPrepareAndFinalizeModular):
    activation_format = _FORMATS.Standard  # All experts of flat batches take it.

    def __init__(
        self, buffer: Calls, num_dispatchers: int, num_experts: int, sp_size: int, **unused: object
    ) -> None:
        if unknown := unused.keys() - _UNUSED:
            raise _seams.VLLM.moved(f"DeepEPV2PrepareAndFinalize takes {', '.join(sorted(unknown))}")
        super().__init__()
        self._calls, self._exchange = buffer, buffer.exchange
        self._ranks, self._sp_size = num_dispatchers, sp_size
        # vLLM gives the first `_fuller_ranks` one expert more than the others. The exchange has that many
        # places on every rank, so the others leave their last one empty.
        self._fewest, self._fuller_ranks = divmod(num_experts, num_dispatchers)
        places = self._exchange.local_experts
        rank = places.start // len(places)
        self._first_expert = rank * self._fewest + min(rank, self._fuller_ranks)
        self._local_experts = self._fewest + (rank < self._fuller_ranks)
        self._other_expert = 0 if rank else num_experts - 1  # Any that is not on this rank.
        self._experts_skip_unused, self._shared_global_scale = True, False
        self._routes: dict[int, ferry_ep.Route | None] = {}  # By micro-batch.

    @staticmethod
    def maybe_roundup_layer_hidden_size(hidden_size: int, dtype: torch.dtype) -> int:
        return hidden_size

    def num_dispatchers(self) -> int:
        return self._ranks

    def output_is_reduced(self) -> bool:
        return True

    def max_num_tokens_per_rank(self) -> None:
        return None

    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def post_init_setup(self, fused_experts: Any) -> None:
        self._experts_skip_unused = fused_experts.activation_format() is _FORMATS.PaddedStandard
        # NVFP4 rows can be quantised on the way only if all ranks' experts have one global scale.
        config = fused_experts.quant_config
        if config.quant_dtype != "nvfp4" or fused_experts.expects_unquantized_inputs:
            return
        scales = [config.a1_gscale.flatten()[0].item()] * self._ranks
        # With EPLB vLLM has made them equal, and may load weights again after a rank has died.
        if not fused_experts.moe_config.moe_parallel_config.enable_eplb:
            with torch.device("cpu"):
                dist.all_gather_object(scales, scales[0], get_ep_group().cpu_group)
        self._shared_global_scale = len(set(scales)) == 1

    def _batches(self, own_tokens: int) -> list[int]:
        """The tokens of each worker of each data-parallel rank."""
        metadata = get_forward_context().dp_metadata if is_forward_context_available() else None
        if metadata is None:
            return [own_tokens]
        return [-(-tokens // self._sp_size) for tokens in metadata.num_tokens_across_dp_cpu.tolist()]

    def supports_async(self) -> bool:
        """vLLM asks in each step. A small batch with nothing to overlap is fastest in whole calls."""
        return bool(dbo_enabled()) or max(self._batches(0)) > _SHARED_EXPERTS_STREAM_TOKENS

    def allocate_fused_expert_output(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, weight_and_reduce_impl: Any
    ) -> Tensor | None:
        """The rows that a combine will read. With None, vLLM puts them in its scratch."""
        if not isinstance(weight_and_reduce_impl, reductions.TopKWeightAndReduceNoOP):
            return None  # The combine reads their sums, which are a new tensor.
        if dbo_enabled():  # The other micro-batch uses the scratch during this one's combine.
            return torch.empty(shape, dtype=dtype, device=device)
        return self._calls.direct_output(shape, dtype)

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> Any:
        config = None if defer_input_quant else quant_config
        arguments = self._dispatch_arguments(a1, topk_weights, topk_ids, apply_router_weight_on_input, config)
        with self._unused_rows():
            got = self._calls.run(self._exchange.dispatch, **arguments)
        return self._for_experts(got, a1, arguments, config)

    def prepare_async(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> Any:
        config = None if defer_input_quant else quant_config
        arguments = self._dispatch_arguments(a1, topk_weights, topk_ids, apply_router_weight_on_input, config)
        exchange, tokens = self._exchange, max(self._batches(len(a1)))
        with self._unused_rows():
            if not dbo_enabled():  # Only another micro-batch has work to run beside a dispatch.
                got = self._calls.run(exchange.dispatch, **arguments)
                return lambda: self._for_experts(got, a1, arguments, config)
            end = self._calls.start(exchange.dispatch, exchange.send_dispatch, tokens, **arguments)
        return end, lambda: self._for_experts(end(), a1, arguments, config)

    def _unused_rows(self) -> torch.set_grad_enabled:
        """A dispatch zeroes them while gradients are enabled. No argument needs a gradient."""
        return torch.set_grad_enabled(not self._experts_skip_unused)

    def _dispatch_arguments(
        self, x: Tensor, weights: Tensor, ids: Tensor, weights_on_input: bool, config: Any
    ) -> dict[str, Any]:
        if weights_on_input:
            if ids.shape[1] != 1:
                raise ValueError(f"apply_router_weight_on_input needs a top-k of 1, and it is {ids.shape[1]}")
            x = x * weights.to(x.dtype)
        if self._fuller_ranks and self._fewest:
            ids = ids + (ids - self._fuller_ranks * (self._fewest + 1)).clamp_(min=0) // self._fewest
        batches = self._batches(len(x))
        rows = (
            {"x": x} if config is None else _quantization.for_dispatch(x, config, self._shared_global_scale)
        )
        capacity = sum(batches) * (self._ranks // len(batches))
        return rows | {
            "topk_idx": ids,
            "topk_weights": weights.float(),
            "layout": "rank",
            "capacity": capacity,
        }

    def _for_experts(
        self, got: ferry_ep.Dispatched | None, x: Tensor, arguments: dict[str, Any], config: Any
    ) -> Any:
        self._routes[dbo_current_ubatch_id()] = None if got is None else got.route
        if got is None:  # With no rows, vLLM does not run the experts.
            return x[:0], None, None, arguments["topk_idx"][:0], arguments["topk_weights"][:0]
        rows, scales = (got.x, None) if config is None else _quantization.for_experts(got, config)
        ids = got.topk_idx
        assert ids is not None
        if not self._experts_skip_unused:
            return (
                rows,
                scales,
                None,
                (ids + self._first_expert).where(ids >= 0, self._other_expert),
                got.weights,
            )
        if self._first_expert:
            ids = ids.add(ids >= 0, alpha=self._first_expert)
        return (
            rows,
            scales,
            mk.ExpertTokensMetadata(got.counts[: self._local_experts], None),
            ids,
            got.weights,
        )

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        y = _reduced(
            fused_expert_output, topk_weights, topk_ids, apply_router_weight_on_input, weight_and_reduce_impl
        )
        route = self._routes.pop(dbo_current_ubatch_id())
        self._calls.run(self._exchange.combine, _apart(y, output), route, out=output)
        self._fill_after_fault(output)

    def finalize_async(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> tuple[Callable[[], Any], Callable[[], None]]:
        y = _reduced(
            fused_expert_output, topk_weights, topk_ids, apply_router_weight_on_input, weight_and_reduce_impl
        )
        dbo_maybe_run_recv_hook()  # vLLM leaves it to the back end to end the other micro-batch's call here.
        exchange, route = self._exchange, self._routes.pop(dbo_current_ubatch_id())
        tokens = max(self._batches(len(output)))
        end = self._calls.start(
            exchange.combine, exchange.send_combine, tokens, _apart(y, output), route, out=output
        )

        def receive() -> None:
            end()
            self._fill_after_fault(output)

        return end, receive

    def _fill_after_fault(self, output: Tensor) -> None:
        """A failed combine gives NaN. An engine that is to recover must not get that into its KV cache."""
        calls = self._calls
        if calls.failure is not None:
            output.fill_(0 if calls.fault_tolerant else torch.nan)
        elif calls.fault_tolerant:
            output.masked_fill_(self._exchange.status.view(torch.bool)[0], 0)


def _apart(y: Tensor, output: Tensor) -> Tensor:
    """vLLM lets the experts write into the output if the shapes agree, as when no other rank has tokens."""
    return y.clone() if y is output else y


def _reduced(y: Tensor, weights: Tensor, ids: Tensor, weights_on_input: bool, reduction: Any) -> Tensor:
    """One weighted sum for each row of the dispatch. Most experts have made it themselves."""
    if len(y) == 0:
        return y
    if isinstance(reduction, reductions.TopKWeightAndReduceDelegate):
        reduction = reductions.TopKWeightAndReduceContiguous()
    summed: Tensor = reduction.apply(None, y, weights, ids, weights_on_input)
    return summed
