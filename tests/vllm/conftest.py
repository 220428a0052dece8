"""These tests run in a pytest of their own. It imports vLLM once, and forks for each engine."""

import gc
import importlib
import os

import pytest

os.environ.update(
    CUDA_VISIBLE_DEVICES="",  # With it, vLLM keeps Triton although there is no GPU.
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    TRITON_INTERPRET="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="WARNING",
    VLLM_MLA_DISABLE="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_TARGET_DEVICE="cpu",
)
os.environ.pop("FERRY_VLLM", None)


@pytest.fixture(scope="session", autouse=True)
def _import_vllm(tmp_path_factory):
    """It loads no plugin, so each child starts from a vLLM that nothing has changed."""
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm"))
    for name in (
        "v1.worker.cpu_worker",
        "entrypoints.llm",
        "entrypoints.cli.serve",
        "model_executor.models.deepseek_v2",
        "model_executor.layers.quantization.compressed_tensors.compressed_tensors",
        "v1.attention.backends.cpu_attn",
    ):
        importlib.import_module(f"vllm.{name}")
    gc.freeze()  # vLLM collects garbage often, and each child would copy and search all these objects.


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """It has a shared expert, and the least hidden size that DeepEP's low-latency mode takes."""
    import torch
    from transformers import DeepseekV2Config, DeepseekV2ForCausalLM

    torch.manual_seed(0)
    config = DeepseekV2Config(
        vocab_size=256,
        hidden_size=2048,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        first_k_dense_replace=0,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=None,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=32,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_shared_experts=1,
        max_position_embeddings=512,
        initializer_range=0.05,
    )
    folder = tmp_path_factory.mktemp("model")
    weights = DeepseekV2ForCausalLM(config).bfloat16().requires_grad_(False)
    for layer in weights.model.layers:
        layer.self_attn.o_proj.weight[:, 64:] = 0  # So the sum of two tensor-parallel workers is exact.
    weights.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def control(model):
    """The answers of one engine without Ferry."""
    from engines import REQUESTS, answer, on_engines

    return on_engines(model, lambda llm, _: answer(llm, REQUESTS), 1, {})[0]
