"""Hugging Face models with sharded experts equal the unsharded ones.

Only the ranks of one pool import transformers, which takes seconds.
"""

import copy
import importlib.util
import weakref

import pytest
import torch

import ferry_ep.nn
from ranks import on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="no transformers")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
# On three ranks, 4 experts leave one rank without any, and 20 tokens cannot reach all of 47.
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 47, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 7},
}


def build(kind, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def prompts(rank, index):
    shape = [(2, 5), (1, 2), (2, 4)][index]
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(index)).to(rank.device)


@pytest.mark.parametrize(
    ("kind", "checkpointed"),
    [("mixtral", False), ("qwen3_moe", False), ("gpt_oss", False), ("mixtral", True)],
)
@on_ranks(3, across=False)
def test_logits_and_gradients_match(rank, kind, checkpointed):
    model = build(kind)
    plain = copy.deepcopy(model).to(rank.device)
    batches = [prompts(rank, index) for index in range(rank.size)]
    wanted = [plain(ids, labels=ids, output_router_logits=True) for ids in batches]
    (sum(each.loss for each in wanted) / rank.size).backward()

    unsharded = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    if checkpointed:
        model.gradient_checkpointing_enable()
    with ferry_ep.nn.shard_experts(model, max_tokens=16, device=rank.device, timeout=60) as ex:
        got = model(batches[rank.index], labels=batches[rank.index], output_router_logits=True)
        got.loss.backward()
        ferry_ep.nn.average_gradients(model)
        assert ex.stats()["dispatches"] >= 2 * SIZES["num_hidden_layers"]
    assert unsharded() is None
    assert model.state_dict().keys() == plain.state_dict().keys()

    local = list(ex.local_experts)
    want = {name: p.grad[local] if ".experts." in name else p.grad for name, p in plain.named_parameters()}
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(got.logits, wanted[rank.index].logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients, want, atol=2e-5, rtol=1e-3)


@on_ranks(3, across=False)
def test_generation_matches_without_host_waits(rank):
    model, ids = build("qwen3_moe").to(rank.device).eval(), prompts(rank, rank.index)
    options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 4, "max_new_tokens": 4}
    want = model.generate(ids, **options)
    with ferry_ep.nn.shard_experts(model, max_tokens=16, timeout=60) as ex:
        with ferry_ep.nn.fixed_capacity(model, 20):
            assert torch.equal(model.generate(ids, **options), want)
        assert (ex.stats()["dispatches"], ex.stats()["host_waits"]) == (8, 0)


@on_ranks(3, across=False)
def test_unsupported_models_are_rejected_unchanged(rank):
    def rejected(model, message, **options):
        before = list(model.modules()), [id(parameter) for parameter in model.parameters()]
        with pytest.raises(ValueError, match=message):
            ferry_ep.nn.shard_experts(model, **options)
        assert (list(model.modules()), [id(parameter) for parameter in model.parameters()]) == before

    rejected(build("llama"), "LlamaForCausalLM, which has no experts")
    rejected(build("mixtral").double(), "gate_up_proj is a Parameter of torch.float64")
    rejected(build("mixtral").to("meta"), "on meta")
    rejected(torch.nn.ModuleList(map(build, MODELS)), "shard each part by itself")
    scaled = build("mixtral")
    scaled.model.layers[1].mlp.experts.register_buffer("scales", torch.ones(4))
    rejected(scaled, r"model.layers.1.mlp.experts holds \[.*'scales'\]")

    model = build("mixtral")
    rejected(model, "device is 'tpu'", device="tpu")
    ferry_ep.nn.shard_experts(model, max_tokens=16).close()
    rejected(model, "sharded already")
