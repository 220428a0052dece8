"""Each rank's tokens and routing, made from the seed, so that any rank can make any other's."""

from dataclasses import dataclass

import torch

from .options import Options

_GROUPS, _GROUPS_PER_TOKEN = 8, 4  # DeepSeek-V3's.
_SCALE_BLOCK = 128
_FP8_MAX = 448


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    scales: torch.Tensor
    topk_idx: torch.Tensor
    weights: torch.Tensor

    def matrices(self, form: str) -> list[torch.Tensor]:
        """What a dispatch delivers: the rows, as bytes if they are FP8, and then any scales."""
        if form == "bf16":
            return [self.x]
        data, scales = (self.x, self.scales) if form == "fp8" else _scaled_for_fp8(self.x)
        return [data.to(torch.float8_e4m3fn).view(torch.uint8), scales]


def _scaled_for_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = x.shape[1]
    blocks = torch.nn.functional.pad(x.float(), (0, -hidden % _SCALE_BLOCK)).unflatten(1, (-1, _SCALE_BLOCK))
    peaks = blocks.abs().amax(2).clamp(min=1e-4)
    # With a number for a dividend, torch would multiply by a rounded reciprocal.
    multipliers = torch.full_like(peaks, _FP8_MAX) / peaks
    return (blocks * multipliers[..., None]).flatten(1)[:, :hidden].contiguous(), peaks * (1 / _FP8_MAX)


def make_inputs(options: Options, rank: int, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed((options.seed * options.ranks + rank) % 2**63)

    def uniform(columns: int) -> torch.Tensor:
        return torch.rand(options.tokens, columns, generator=generator, device=device)

    scores = uniform(options.experts)
    experts = torch.arange(options.experts, device=device)
    if options.routing == "skewed":
        # Draws without replacement with Zipf's law, so that the first ranks hold the hot experts.
        scores = scores.log() * (experts + 1)
    elif options.routing == "group-limited":
        groups = uniform(_GROUPS).argsort(1) < _GROUPS_PER_TOKEN
        scores += groups[:, experts * _GROUPS // options.experts]
    return Inputs(
        x=(uniform(options.hidden) * 4 - 2).bfloat16(),
        scales=uniform(-(-options.hidden // _SCALE_BLOCK)),
        topk_idx=scores.topk(options.topk).indices,
        # With so few digits a product is exact in FP32, so torch's multiply and add equal a fused one.
        weights=uniform(options.topk).bfloat16().float(),
    )
