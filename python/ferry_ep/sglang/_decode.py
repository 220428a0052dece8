"""SGLang's low-latency mode: a matrix of rows for each expert, with no host wait."""

import functools
from typing import Any

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.moe.token_dispatcher import DeepEPLLDispatchOutput, deepep
from sglang.srt.layers.moe.utils import DeepEPMode, DispatcherOutputDtype

from ._capacity import capacity
from ._connection import Connection, connect, is_elastic
from ._mode import FP8_TYPES, Mode, Receive


class Decode(Mode):
    dispatch_mode = DeepEPMode.LOW_LATENCY
    _sent_weights: torch.Tensor | None  # The router's, if they travelled with the rows.
    _row_weights: torch.Tensor | None

    def set_quant_config(self, quant_config: dict[str, Any]) -> None:
        super().set_quant_config(quant_config)
        self._nvfp4 = self._dtype is DispatcherOutputDtype.NVFP4
        self._scales_per_token = self._nvfp4 and bool(quant_config.get("nvfp4_per_token_activation"))
        if self._scales_per_token and is_elastic():
            raise ValueError(
                "these experts take NVFP4 with a scale for each token, which Ferry cannot repeat after a "
                "fault; leave out --elastic-ep-backend"
            )

    def connect(self, device: torch.device) -> Connection:
        return connect(self._shape, device, round_once=self._scales_per_token)

    def dispatch(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, overlap: bool) -> Receive:
        (exchange, recovery), shape = self.connect(x.device), self._shape
        options: dict[str, Any] = {"capacity": capacity(shape.group, len(x))}
        rows: Any = x
        sent = weights
        if self._scales_per_token:  # A token's scale travels in place of the weights of its top-k entries.
            data, scales, per_token = deepep._quantize_per_token_nvfp4(x)
            rows, sent = (data, scales), per_token[:, None].expand(ids.shape).contiguous()
            options["scale_layout"] = "tiled"
        elif self._nvfp4:
            factors = self.quant_config.get("input_global_scale")  # One for each expert, all equal.
            factor = None if factors is None else factors.flatten()[:1]
            options.update(quantize="nvfp4", global_scale=factor, scale_layout="tiled")
        elif self._dtype in FP8_TYPES:
            options.update(self._fp8("column"))

        receive: Receive
        if recovery is not None:
            receive = functools.partial(recovery.dispatch, rows, ids, **options)
        elif overlap:
            receive = exchange.send_dispatch(rows, ids, sent, layout="masked", **options).receive
        else:
            receive = functools.partial(exchange.dispatch, rows, ids, sent, layout="masked", **options)
        self._sent_weights = weights if recovery is None and sent is weights else None

        def finish() -> Any:
            got = receive()
            self._route, self._row_weights = got.route, got.weights
            get_global_expert_distribution_recorder().on_deepep_dispatch_low_latency(got.counts)
            data, scales = got.x, got.scales
            if self._nvfp4:  # FlashInfer's kernels index these with the expert last.
                assert scales is not None
                scales = scales.permute(3, 4, 1, 5, 2, 0)
                data = data if self._scales_per_token else data.permute(1, 2, 0)
            expected_rows = ids.numel() * shape.group.size() // shape.num_experts + 1
            per_row = got.weights if self._scales_per_token else None
            return DeepEPLLDispatchOutput(data, scales, ids, weights, got.counts, expected_rows, per_row)

        return finish

    def combine(self, y: torch.Tensor, weights: torch.Tensor, overlap: bool, **options: Any) -> Receive:
        (exchange, recovery), route = self.connect(y.device), self._route
        # With the weights at hand, a rank sums a token's rows before it sends them.
        round_once = weights is not self._sent_weights
        factors = weights if round_once else self._row_weights
        del self._route, self._row_weights, self._sent_weights
        if recovery is not None:
            return functools.partial(recovery.combine, y, route, weights)
        if overlap:
            return exchange.send_combine(y, route, factors, round_once=round_once, **options).receive
        return functools.partial(exchange.combine, y, route, factors, round_once=round_once)

    def combine_beside_experts(
        self, y: torch.Tensor, weights: torch.Tensor, arguments: Any, of_gemm: dict[str, Any]
    ) -> Receive:
        """Single-batch overlap: sends on SGLang's other stream, beside the last GEMM or a shared expert."""
        options = {"num_sms": arguments.num_sms}
        if arguments.overlap and deepep.is_blackwell():
            options.update(ready=arguments.signal, ready_value=arguments.threshold)
        elif arguments.overlap and "block_m" in of_gemm:
            blocks = -(-y.shape[1] // of_gemm["block_m"])
            ready = arguments.signal[: len(y) * blocks].view(len(y), blocks)
            options.update(ready=ready, ready_value=of_gemm["threshold"], ready_rows=of_gemm["block_m"])
        elif arguments.overlap:  # DeepGEMM's BF16 kernel gives no signals.
            return self.combine(y, weights, overlap=False)

        streams = torch.get_device_module(y.device)
        arguments.stream.wait_event(arguments.wait_event)
        with streams.stream(arguments.stream):
            receive = self.combine(y, weights, overlap=True, **options)

        def finish() -> torch.Tensor:
            streams.current_stream().wait_stream(arguments.stream)
            out: torch.Tensor = receive()
            if out.is_cuda:  # The send half may have allocated it.
                out.record_stream(streams.current_stream())
            return out

        return finish
