"""Each rank's tokens and routing, made from the seed, so that any rank can make any other's."""

from dataclasses import dataclass

import torch

from .._native import draw_routing
from .options import ROUTINGS, Workload

_SCALE_BLOCK = 128
_FP8_MAX = 448


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    scales: torch.Tensor
    topk_idx: torch.Tensor
    weights: torch.Tensor

    def matrices(self, row_format: str) -> list[torch.Tensor]:
        """What a dispatch delivers: the rows, as bytes if they are FP8, and then any scales."""
        if row_format == "bf16":
            return [self.x]
        data, scales = (self.x, self.scales) if row_format == "fp8" else _scaled_for_fp8(self.x)
        return [data.to(torch.float8_e4m3fn).view(torch.uint8), scales]


def _scaled_for_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = x.shape[1]
    blocks = torch.nn.functional.pad(x.float(), (0, -hidden % _SCALE_BLOCK)).unflatten(1, (-1, _SCALE_BLOCK))
    peaks = blocks.abs().amax(2).clamp(min=1e-4)
    # With a number for a dividend, torch would multiply by a rounded reciprocal.
    multipliers = torch.full_like(peaks, _FP8_MAX) / peaks
    return (blocks * multipliers[..., None]).flatten(1)[:, :hidden].contiguous(), peaks * (1 / _FP8_MAX)


def through_fp8(rows: torch.Tensor) -> torch.Tensor:
    """The values of rows that were quantised. Only FP64 holds a code times its scale exactly."""
    data, scales = _scaled_for_fp8(rows)
    each = scales.repeat_interleave(_SCALE_BLOCK, 1)[:, : rows.shape[1]]
    return data.to(torch.float8_e4m3fn).double() * each


def fp8_row_bytes(hidden: int) -> int:
    return hidden + 4 * -(-hidden // _SCALE_BLOCK)


def _seed_of(options: Workload, rank: int) -> int:
    return (options.seed * options.ranks + rank) % (1 << 63)


def make_routing(options: Workload, rank: int) -> torch.Tensor:
    """Drawn on the host, so that `ferry plan` knows it for any device."""
    ids = torch.empty(options.tokens, options.topk, dtype=torch.int64)
    draw_routing(
        ROUTINGS[options.routing], options.seed % (1 << 63), _seed_of(options, rank), options.experts, ids
    )
    return ids


def make_inputs(options: Workload, rank: int, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(_seed_of(options, rank))

    def uniform(columns: int) -> torch.Tensor:
        return torch.rand(options.tokens, columns, generator=generator, device=device)

    return Inputs(
        x=(uniform(options.hidden) * 4 - 2).bfloat16(),
        scales=uniform(-(-options.hidden // _SCALE_BLOCK)),
        topk_idx=make_routing(options, rank).to(device),
        # With so few digits a product is exact in FP32, so torch's multiply and add equal a fused one.
        weights=uniform(options.topk).bfloat16().float(),
    )
