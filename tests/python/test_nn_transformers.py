"""Hugging Face models with sharded experts equal the unsharded ones.

Only the ranks import transformers, which takes seconds.
"""

import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import ferry_ep.nn
from pretrained import MODELS, SIZES, build, needs
from ranks import on_ranks

pytestmark = needs("transformers")


def prompts(rank, index):
    shape = [(2, 5), (1, 2), (2, 4)][index]
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(index)).to(rank.device)


@pytest.mark.parametrize(
    ("kind", "checkpointed", "spare_experts"),
    [
        ("mixtral", False, 0),
        ("qwen3_moe", False, 0),
        ("gpt_oss", False, 0),
        ("mixtral", True, 0),
        ("gpt_oss", False, 1),
    ],
)
@on_ranks(3, across=False)
def test_logits_and_gradients_match(rank, kind, checkpointed, spare_experts):
    model = build(kind)
    plain = copy.deepcopy(model).to(rank.device)
    batches = [prompts(rank, index) for index in range(rank.size)]
    wanted = [plain(ids, labels=ids, output_router_logits=True) for ids in batches]
    (sum(each.loss for each in wanted) / rank.size).backward()

    unsharded = StorageWeakRef(model.model.layers[0].mlp.experts.down_proj.untyped_storage())
    if checkpointed:
        model.gradient_checkpointing_enable()
    with ferry_ep.nn.shard_experts(
        model, max_tokens=16, device=rank.device, timeout=60, spare_experts=spare_experts
    ) as ex:
        got = model(batches[rank.index], labels=batches[rank.index], output_router_logits=True)
        got.loss.backward()
        ferry_ep.nn.average_gradients(model)
        assert ex.stats()["dispatches"] >= 2 * SIZES["num_hidden_layers"]
    assert unsharded.expired()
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
def test_a_prefill_beyond_the_capacity_is_an_error(rank):
    model, ids = build("mixtral").to(rank.device).eval(), prompts(rank, 0)
    with (
        pytest.raises(ferry_ep.Error, match="capacity"),
        ferry_ep.nn.shard_experts(model, max_tokens=16, timeout=20 if rank.on_gpu else 60),
        ferry_ep.nn.fixed_capacity(model, rank.size * len(ids)),
    ):
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2)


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
    rejected(torch.nn.parallel.DistributedDataParallel(model), "call shard_experts first")
    rejected(model, "device is 'tpu'", device="tpu")
    ferry_ep.nn.shard_experts(model, max_tokens=16).close()
    rejected(model, "sharded already")
