"""After `shard_experts`, the tools around a Hugging Face model give the unsharded model's results."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist

import ferry_ep.nn
from pretrained import (
    as_under_torchrun,
    assert_same_weights,
    build,
    load,
    logged,
    needs,
    sequences,
    train_alone,
    trainer_for,
)
from ranks import on_ranks
from training import ONLY_ON_CPU, adam, assert_same

pytestmark = needs("transformers")


def shard(rank, model):
    return ferry_ep.nn.shard_experts(model, max_tokens=32, device=rank.device, timeout=60)


def step(rank, model, optimiser, sharded):
    ids = sequences(2 * rank.size).to(model.device)
    ids = ids.chunk(rank.size)[rank.index] if sharded else ids
    loss = model(ids, labels=ids).loss
    loss.backward()
    if sharded:
        ferry_ep.nn.average_gradients(model)
    optimiser.step()
    optimiser.zero_grad()
    return loss


def with_lora(model):
    import peft

    # For the other two, "all-linear" includes the experts.
    named = ["experts.gate_up_proj", "experts.down_proj"] if model.config.model_type == "gpt_oss" else None
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", target_parameters=named)
    )


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@on_ranks(3, across=False)
def test_save_pretrained_writes_the_whole_model(rank, kind, tmp_path):
    model, plain = build(kind), build(kind)
    with shard(rank, model):
        copied = copy.deepcopy(model)
        copied.model.layers[1].mlp.experts.down_proj.data.zero_()
        model.save_pretrained(tmp_path / "model")
        copied.save_pretrained(tmp_path / "given", state_dict=model.state_dict())
        copied.save_pretrained(tmp_path / "copy")
    for name in ("model", "given"):
        assert_same_weights(load(tmp_path / name), plain)
    plain.model.layers[1].mlp.experts.down_proj.data.zero_()
    assert_same_weights(load(tmp_path / "copy"), plain)


@on_ranks(3, across=False)
def test_a_save_that_fails_says_so_on_the_ranks_that_called_it(rank, tmp_path):
    model = build("mixtral")
    with shard(rank, model):
        sharding = model.model.layers[0].mlp.experts._sharding
        if rank.index == 0:
            sharding.timeout = 0.1
            with pytest.raises(ferry_ep.Error, match="call it on every rank"):
                model.save_pretrained(tmp_path / "model")
            assert not (tmp_path / "model").exists()
            sharding.timeout = 60
            (tmp_path / "file").touch()
        dist.barrier()
        with pytest.raises(ferry_ep.Error if rank.index else NotADirectoryError, match="Not a directory"):
            model.save_pretrained(tmp_path / "file" / "model")
        model.save_pretrained(tmp_path / "model")
    assert_same_weights(load(tmp_path / "model"), build("mixtral"))


@on_ranks(3, across=False)
def test_an_optimiser_from_before_the_sharding_trains_the_experts(rank):
    model, plain = build("mixtral"), build("mixtral")
    model.to(rank.device), plain.to(rank.device)
    optimiser, reference = adam(model), adam(plain)
    earlier_graph = step(rank, model, optimiser, sharded=False)
    with shard(rank, model) as ex:
        assert step(rank, model, optimiser, sharded=True) < earlier_graph
    for _ in range(2):
        step(rank, plain, reference, sharded=False)
    assert_same(model, plain, ex)


@needs("peft")
@pytest.mark.parametrize(
    ("kind", "adapted_first"), [("qwen3_moe", False), ("mixtral", True), ("gpt_oss", False)]
)
@on_ranks(3, across=False)
def test_lora_on_the_experts(rank, kind, adapted_first, tmp_path):
    import peft

    model, plain = build(kind), with_lora(build(kind)).to(rank.device)
    assert any("experts.lora_A" in name for name, _ in plain.named_parameters())
    model = with_lora(model) if adapted_first else model
    with shard(rank, model) as ex:
        model = model if adapted_first else with_lora(model)
        optimiser, reference = adam(model), adam(plain)
        for _ in range(2):
            step(rank, model, optimiser, sharded=True)
            step(rank, plain, reference, sharded=False)
        if rank.index == 0:
            model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
            assert_same_weights(peft.PeftModel.from_pretrained(build(kind), tmp_path / "adapter"), plain)
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert ex.stats()["dispatches"] > 0
    assert_same_weights(load(tmp_path / "merged"), plain.merge_and_unload())


@needs("accelerate")
@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_trainer_trains_saves_and_resumes(rank, tmp_path):
    plain = build("mixtral")
    want = train_alone(plain, 3)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model = build("mixtral")
        with as_under_torchrun(rank), shard(rank, model):
            trainer = trainer_for(model, tmp_path, 3, save_steps=2)
            trainer.train(resume)
            trainer.save_model(tmp_path / "final")
        assert logged(trainer) == pytest.approx(want, rel=1e-3)
        assert_same_weights(load(tmp_path / "final"), plain)
        dist.barrier()


@needs("accelerate", "peft")
@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_trainer_with_lora_trains_and_resumes(rank, tmp_path):
    want = train_alone(with_lora(build("mixtral")), 3)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        model = build("mixtral")
        with as_under_torchrun(rank), shard(rank, model):
            trainer = trainer_for(with_lora(model), tmp_path, 3, save_steps=2)
            trainer.train(resume)
        assert logged(trainer) == pytest.approx(want, rel=1e-3)
        dist.barrier()


@needs("accelerate")
@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_accelerate_saves_all_experts_and_resumes(rank, tmp_path):
    import accelerate
    from safetensors.torch import load_file

    def prepared():
        accelerator, model = accelerate.Accelerator(cpu=True), build("mixtral")
        exchange = stack.enter_context(shard(rank, model))
        return accelerator, exchange, *accelerator.prepare(model, adam(model))

    def wrapped_step(wrapped, optimiser):
        ids = sequences(2 * rank.size).chunk(rank.size)[rank.index]
        wrapped(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    plain = build("mixtral")
    reference = adam(plain)
    step(rank, plain, reference, sharded=False)
    with as_under_torchrun(rank), contextlib.ExitStack() as stack:
        accelerator, _, wrapped, optimiser = prepared()
        wrapped_step(wrapped, optimiser)
        for safe, read, name in [
            (True, load_file, "model.safetensors"),
            (False, torch.load, "pytorch_model.bin"),
        ]:
            accelerator.save_state(tmp_path / f"state-{safe}", safe_serialization=safe)
            accelerator.save_model(wrapped, tmp_path / "model", safe_serialization=safe)
            torch.testing.assert_close(
                read(tmp_path / "model" / name), plain.state_dict(), atol=1e-4, rtol=1e-3
            )
        step(rank, plain, reference, sharded=False)
        for safe in (True, False):
            accelerator, ex, wrapped, optimiser = prepared()
            accelerator.load_state(tmp_path / f"state-{safe}")
            wrapped_step(wrapped, optimiser)
            assert_same(wrapped.module, plain, ex)


@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_save_pretrained_under_fully_shard(rank, tmp_path):
    from torch.distributed.fsdp import fully_shard

    model = build("mixtral")
    with shard(rank, model):
        fully_shard(model, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cpu"))
        model.save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), build("mixtral"))
