"""The low-latency dispatch of rows that are NVFP4 already, as SGLang's build of DeepEP has it."""

from collections.abc import Callable
from typing import Any

import torch

from ferry_ep.backend import DispatchCall, checks, new_route

from . import _arguments, _calls
from ._arguments import MaybeTensor, at_least, public_call
from ._handles import LOW_LATENCY, Handle
from ._low_latency import LowLatencyMode, handle_fields, make_hook

_BYTES_PER_SCALE = 8  # 16 values.


class Fp4Dispatch(LowLatencyMode):
    @public_call
    def low_latency_dispatch_fp4(
        self,
        x: torch.Tensor,
        x_scales: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: MaybeTensor = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[Any, ...]:
        """Like `low_latency_dispatch`. The rows come with their block scales and any per-token scales."""
        backend, split = self._backend, return_recv_hook
        experts = at_least("num_experts", num_experts, 1)
        device, local = backend.device, len(_calls.experts_here(backend, experts))
        with self._low_latency_scope(async_finish, split) as scope:
            data, scales = _arguments.matrix("x", x, device), _arguments.matrix("x_scales", x_scales, device)
            tokens, width = data.shape
            for name, each in (("x", data), ("x_scales", scales)):
                if each.element_size() != 1:
                    raise ValueError(f"{name} has dtype {each.dtype}; pass a 1-byte type")
            blocks = -(-width // _BYTES_PER_SCALE)
            checks.tensor("x_scales", scales, device, (tokens, blocks), "[tokens, hidden / 16]")
            if swizzle_scales and blocks % 4 != 0:
                raise ValueError(f"x has {2 * width} values a row; with swizzle_scales, use a multiple of 64")
            name = "num_max_dispatch_tokens_per_rank"
            max_tokens = _arguments.max_tokens_for(name, num_max_dispatch_tokens_per_rank, tokens)
            ids = _arguments.ids(topk_idx, device, tokens)
            factors = _arguments.floats("per_token_scale", per_token_scale, device, (tokens,), "[tokens]")
            call = DispatchCall(
                new_route(ids, experts, local, "masked", backend.ranks * max_tokens, backend),
                data,
                # A token's scale travels as the weight of each of its top-k entries.
                None if factors is None else factors[:, None].expand(ids.shape).contiguous(),
                ids,
                scales,
                scale_layout="tiled" if swizzle_scales else "row",
                sources=True,
                agreed=f"{name}={max_tokens}",
                needs_overflow=False,
                max_tokens=max_tokens,
            )
            receive: Callable[[], object]
            if self._recovery is not None:
                got, receive = self._recovery.send_dispatch(call)
            else:
                pending = backend.start(call, True)
                got, receive = pending.result, pending.receive
            self._checked_calls += 1
            if not split:
                receive()
            scope.keep((x, x_scales, topk_idx, per_token_scale), (_calls.tensors_of(got),))

        assert got.scales is not None
        rows = got.x, got.scales.permute(3, 4, 1, 5, 2, 0) if swizzle_scales else got.scales
        return (
            rows if factors is None else (*rows, got.weights),
            got.counts,
            Handle.make(LOW_LATENCY, got.route, handle_fields(max_tokens, 2 * width, experts)),
            scope.event,
            make_hook(backend, receive) if split else None,
        )
