"""Torch versions of the GPU kernels that SGLang's dispatchers and its DeepGEMM runner call."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

import formats
from reference import fma

LAYERS = "sglang.srt.layers"


def matmul(rows, weights):
    """In FP64, so that a row's result does not depend on its batch."""
    return (rows.double() @ weights.double().T).bfloat16()


def silu_and_mul(gate_and_up):
    gate, up = gate_and_up.double().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up).bfloat16()


def _masked_gemm(rows, weights, out, counts, expected_rows):
    out.fill_(torch.nan)
    for expert, count in enumerate(counts.tolist()):
        out[expert, :count] = matmul(rows[expert, :count], weights[expert])


def _contiguous_gemm(rows, weights, out, experts):
    for expert, matrix in enumerate(weights):
        out[experts == expert] = matmul(rows[experts == expert], matrix)


def _scatter(rows, scales, ids, padded_counts, _, starts, out, out_scales, experts, places, scale_ue8m0):
    assert (padded_counts % 128 == 0).all()
    experts.copy_(torch.repeat_interleave(padded_counts))
    for expert, start in enumerate((padded_counts.cumsum(0) - padded_counts).tolist()):
        tokens = (ids == expert).nonzero()[:, 0]
        assert len(tokens) <= padded_counts[expert]
        out[start : start + len(tokens)] = rows[tokens]
        places[ids == expert] = torch.arange(start, start + len(tokens), device=ids.device)


def _gather(rows, ids, weights, places, out):
    sums = torch.zeros_like(out, dtype=torch.float32)
    for column, here in enumerate((ids >= 0).T):
        sums[here] = fma(weights[here, column, None], rows[places[here, column]], sums[here])
    out.copy_(sums)


def _quantize_fp8(x, block, column_major_scales, scale_tma_aligned, scale_ue8m0):
    assert block == 128
    data, scales = formats.quantize(x.cpu(), *(("fp8_pow2", None, "packed") if scale_ue8m0 else ("fp8",)))
    scales = formats.as_bytes(scales).view(torch.int32) if scale_ue8m0 else scales
    return data.to(x.device), (scales.T.contiguous().T if column_major_scales else scales).to(x.device)


def quantize_per_token_nvfp4(x):
    per_token = x.float().abs().amax(1)
    data, scales = formats.quantize((x / per_token[:, None]).cpu(), "nvfp4")
    return data.to(x.device), scales.view(torch.uint8).to(x.device), per_token


@contextlib.contextmanager
def in_torch(rank):
    runner, kernels = f"{LAYERS}.moe.moe_runner.deep_gemm", "sglang.kernels.ops.moe.ep_moe_kernels"
    dispatchers = f"{LAYERS}.moe.token_dispatcher"
    replacements = {
        f"{LAYERS}.deep_gemm_wrapper.grouped_gemm_nt_bf16_masked": _masked_gemm,
        f"{LAYERS}.deep_gemm_wrapper.grouped_gemm_nt_bf16_contig": _contiguous_gemm,
        f"{runner}._legacy_silu_and_mul": lambda rows, out: out.copy_(silu_and_mul(rows)),
        # These two keep the runner from pinning memory, which needs a GPU.
        f"{runner}.get_offloader": lambda: SimpleNamespace(forbid_copy_engine_usage=True),
        f"{runner}.copy_list_to_gpu_no_ce": lambda counts: torch.tensor(counts, device=rank.device),
        f"{kernels}.silu_and_mul_masked_fwd": lambda rows, out, *_, **__: out.copy_(silu_and_mul(rows)),
        f"{kernels}.ep_scatter": _scatter,
        f"{kernels}.ep_gather": _gather,
        f"{dispatchers}.deepep.sglang_per_token_group_quant_fp8": _quantize_fp8,
        f"{dispatchers}.deepep_v2.sglang_per_token_group_quant_fp8": _quantize_fp8,
        f"{dispatchers}.deepep._quantize_per_token_nvfp4": quantize_per_token_nvfp4,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield
