"""Gives vLLM's experts their rows in the format that they ask for, with the fewest bytes on the link."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import utils
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

import ferry_ep


def _with_vllm(x: torch.Tensor, scale: torch.Tensor | None, config: Any) -> Any:
    return utils.moe_kernel_quantize_input(
        x,
        scale,
        config.quant_dtype,
        config.per_act_token_quant,
        config.block_shape,
        is_scale_swizzled=config.is_scale_swizzled,
        mx_alignment=config.mx_alignment,
    )


def for_dispatch(x: torch.Tensor, config: Any, shared_global_scale: bool) -> dict[str, Any]:
    """The arguments of a dispatch that concern its rows. `for_experts` converts those sent unchanged."""
    dtype, block = config.quant_dtype, config.block_shape
    layout = "tiled" if config.is_scale_swizzled else "row"
    if dtype == torch.float8_e4m3fn and block is not None and block[1] == 128:
        return {"x": x, "quantize": "fp8_pow2" if is_deep_gemm_e8m0_used() else "fp8"}
    if dtype == "mxfp8" and x.shape[1] % (config.mx_alignment or 1) == 0:
        return {"x": x, "quantize": "mxfp8", "scale_layout": layout}
    if dtype == "nvfp4" and shared_global_scale:
        scale = config.a1_gscale.flatten()[:1]  # It has the same value for each expert.
        return {"x": x, "quantize": "nvfp4", "scale_layout": layout, "global_scale": scale}
    has_row_scales = config.a1_scale is None and (config.per_act_token_quant or block is not None)
    if dtype in (torch.float8_e4m3fn, torch.int8) and has_row_scales:
        return {"x": _with_vllm(x, None, config)}
    return {"x": x}


def for_experts(got: ferry_ep.Dispatched, config: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The rows and their scales, shaped as vLLM's own kernels would give them."""
    if got.scales is None:
        # A scale for the whole tensor is the receiving rank's own.
        scale = config.a1_gscale if config.quant_dtype == "nvfp4" else config.a1_scale
        if config.act_scale_is_tensor_wide(scale):
            assert got.topk_idx is not None
            scale = utils.masked_amax_scale(got.x, config.quant_dtype, row_valid=(got.topk_idx >= 0).any(1))
        x, scales = _with_vllm(got.x, scale, config)
        return x, scales
    if config.quant_dtype == "mxfp8":
        scales = got.scales.view(torch.uint8)
        return got.x, scales.flatten() if config.is_scale_swizzled else scales
    if config.quant_dtype == "nvfp4" and config.is_scale_swizzled:
        tiles, words = got.scales.shape[:2]
        return got.x, got.scales.view(torch.float8_e4m3fn).view(tiles * 128, words * 4)
    return got.x, got.scales
