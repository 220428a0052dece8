"""Megatron Core's MoE layer, unmodified, on the drop-in `deep_ep`. Its router runs only on a GPU."""

import importlib.util
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import silu

from dropin import on_drop_in
from ranks import ONLY_ON_GPU

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="no megatron-core")

RANKS, EXPERTS, TOPK, HIDDEN, INNER = 4, 8, 2, 256, 64


def megatron_layer(backend):
    from megatron.core import parallel_state
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer import TransformerConfig

    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=4,
        hidden_size=HIDDEN,
        ffn_hidden_size=INNER,
        moe_ffn_hidden_size=INNER,
        gated_linear_unit=True,
        activation_func=silu,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        num_moe_experts=EXPERTS,
        expert_model_parallel_size=RANKS,
        moe_router_topk=TOPK,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
    )
    return get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False)(config)


def draw(rank, seed, *shape, scale=1.0):
    """BF16 values as FP32, the same on all ranks."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
    return values.bfloat16().float().to(rank.device)


def one_process(x, upstream, *weights):
    """The output, and the gradients of `x` and the weights."""
    x, router, fc1, fc2 = inputs = [tensor.clone().requires_grad_() for tensor in (x, *weights)]
    logits = x @ router.T
    best, ids = logits.topk(TOPK)
    factors = torch.zeros_like(logits).scatter(-1, ids, best.softmax(-1))
    gate, up = torch.einsum("...h,eih->...ei", x, fc1).chunk(2, -1)
    out = torch.einsum("...ei,ehi->...h", silu(gate) * up * factors[..., None], fc2)
    return out, *torch.autograd.grad(out, inputs, upstream)


def assert_near(name, got, want):
    """Each row is within the rounding of BF16, which a lost or misplaced row is far outside of."""
    error, size = (got.float() - want).norm(dim=-1), want.norm(dim=-1)
    allowed = 0.03 * size + 0.01 * size.mean()
    assert (error <= allowed).all(), f"{name} is off by {(error / allowed).max():.2f} times the tolerance"


@ONLY_ON_GPU
@pytest.mark.parametrize("backend", ["deepep", "hybridep", "deepepv2"])
@on_drop_in(RANKS)
def test_moe_layer_matches_one_process(rank, backend):
    from megatron.core.transformer.moe.fused_a2a import reset_fused_a2a_buffers

    layer = megatron_layer(backend).to(rank.device)
    # Multiples of 1/8 and 1/64 sum exactly, so both sides pick the same experts; column 1 breaks the ties.
    router = (draw(rank, 0, EXPERTS, HIDDEN) * 4).round() / 64
    router[:, 0] = 0
    router[-EXPERTS // RANKS :, 0] = -1
    router[:, 1] = torch.arange(EXPERTS) / 2**13
    fc1 = draw(rank, 1, EXPERTS, 2 * INNER, HIDDEN, scale=HIDDEN**-0.5)
    fc2 = draw(rank, 2, EXPERTS, HIDDEN, INNER, scale=INNER**-0.5)
    experts = dict(zip(layer.local_expert_indices, layer.experts.local_experts, strict=True))
    with torch.no_grad():
        layer.router.weight.copy_(router)
        for index, expert in experts.items():
            expert.linear_fc1.weight.copy_(fc1[index])
            expert.linear_fc2.weight.copy_(fc2[index])

    # The last rank's experts must find room on a shared GPU while all other ranks wait in their combine.
    layer.experts.register_forward_pre_hook(lambda *_: time.sleep(0.2 * (rank.index == RANKS - 1)))

    # The second batch outgrows the buffer that the first one sized, and the third leaves the last rank idle.
    for length, aversion in [(16, 0), (320, 0), (32, 16)]:
        x, upstream = (draw(rank, seed + length, RANKS, length, 2, HIDDEN) for seed in (3, 4))
        x = (x * 8).round() / 8
        x[..., 0], x[..., 1] = aversion, 1
        out, for_x, for_router, for_fc1, for_fc2 = one_process(x, upstream, router, fc1, fc2)
        assert for_fc2[-1].any() == (aversion == 0)

        layer.zero_grad()
        mine = x[rank.index].bfloat16().requires_grad_()
        # Megatron would spend most of the test compiling its reshapes.
        with torch.compiler.set_stance("force_eager"):
            got, _ = layer(mine)
            got.backward(upstream[rank.index].bfloat16())
        summed = layer.router.weight.grad.float().cpu()
        dist.all_reduce(summed)

        assert_near("the output", got, out[rank.index])
        assert_near("the input's gradient", mine.grad, for_x[rank.index])
        assert_near("the router's gradient", summed, for_router.cpu())
        for index, expert in experts.items():
            assert_near(f"fc1's gradient in expert {index}", expert.linear_fc1.weight.grad, for_fc1[index])
            assert_near(f"fc2's gradient in expert {index}", expert.linear_fc2.weight.grad, for_fc2[index])
    reset_fused_a2a_buffers()
