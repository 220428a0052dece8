"""As a back end of transformers' own expert parallelism, Ferry gives the unsharded model's results."""

import contextlib
import gc
import importlib.metadata
import io
import re
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferry_ep.nn
from ferry_ep._replicator import Replicator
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
from test_examples import program
from training import ONLY_ON_CPU, gathered


def has_back_ends():
    try:
        return tuple(map(int, importlib.metadata.version("transformers").split(".")[:2])) >= (5, 27)
    except importlib.metadata.PackageNotFoundError:
        return False


pytestmark = pytest.mark.skipif(not has_back_ends(), reason="no transformers 5.27")
EXPERTS = {
    "mixtral": {"num_local_experts": 12},
    "qwen3_moe": {"num_experts": 12},
    "gpt_oss": {"num_local_experts": 12},
}


def both(rank, folder, kind, change=None, name="ferry", options=None, **layout):
    """The model loaded in shards, and whole."""
    from transformers.distributed import DistributedConfig

    import ferry_ep.transformers  # noqa: F401

    plain = build(kind, num_key_value_heads=2, **EXPERTS[kind])
    if change is not None:
        change(plain)
    if rank.index == 0:
        plain.save_pretrained(folder / "start")
    dist.barrier()
    with as_under_torchrun(rank):
        config = DistributedConfig(ep_implementation=name, **layout)
        model = load(folder / "start", distributed_config=config, **options or {})
    return model.train(), plain.to(rank.device)


def backward(rank, model, plain, tp_size=1):
    ids = sequences(rank.size // tp_size).to(rank.device)[:, :5]  # Tensor-parallel ranks get 3 and 2 tokens.
    mine = ids[rank.index // tp_size][None]
    got, want = model(mine, labels=mine), plain(ids, labels=ids)
    got.loss.backward()
    want.loss.backward()
    torch.testing.assert_close(got.logits[0], want.logits[rank.index // tp_size], atol=1e-4, rtol=1e-4)


def assert_same_gradients(model, plain):
    """Gloo cannot gather a DTensor on a GPU, so there the ranks must hold consecutive parts of each."""
    got = {
        name: gathered(parameter.grad.to_local()) if parameter.is_cuda else parameter.grad.full_tensor()
        for name, parameter in model.named_parameters()
    }
    want = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-3)


@ONLY_ON_CPU
@pytest.mark.parametrize(
    "layout",
    [
        {"fsdp_size": 4, "ep_size": 2},
        {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2},
        {"tp_size": 2, "fsdp_size": 2, "ep_size": 4},
    ],
    ids=["fsdp", "replicas", "tensor parallel"],
)
@on_ranks(4, across=False)
def test_gradients_clipping_and_export_match(rank, layout, tmp_path):
    model, plain = both(rank, tmp_path, "qwen3_moe", **layout)
    backward(rank, model, plain, layout.get("tp_size", 1))
    with pytest.raises(ValueError, match="FSDP averages the gradients already"):
        ferry_ep.nn.average_gradients(model)
    assert_same_gradients(model, plain)
    want = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    torch.testing.assert_close(ferry_ep.nn.clip_grad_norm_(model, 0.1), want)
    assert_same_gradients(model, plain)
    for each in (model, plain):
        torch.optim.SGD(each.parameters(), lr=1).step()
    with as_under_torchrun(rank):
        model.save_pretrained(tmp_path / "export")
    assert_same_weights(load(tmp_path / "export"), plain)


def route_only_to_rank_0(model):
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] = 30


@pytest.mark.parametrize("own_kernels", [False, True], ids=["grouped", "the model's own kernels"])
@on_ranks(4, across=False)
def test_rows_are_not_sorted_again_and_ranks_without_any_take_part(rank, own_kernels, tmp_path):
    from transformers.integrations import moe

    kernels = mock.Mock(wraps=moe.batched_mm_experts_forward)
    with mock.patch.dict(moe.ExpertsInterface._global_mapping, mine=kernels):
        options = {"experts_implementation": "mine"} if own_kernels else {}
        model, plain = both(
            rank, tmp_path, "gpt_oss", route_only_to_rank_0, options=options, fsdp_size=4, ep_size=4
        )
        with mock.patch.object(torch, "sort", wraps=torch.sort) as sort:
            backward(rank, model, plain)
    assert (kernels.call_count, sort.call_count) == (2 * own_kernels, 0)
    assert_same_gradients(model, plain)
    (exchange,) = ferry_ep.transformers.exchanges(model)
    assert exchange.stats()["expert_rows"] == ([0, 0, 0] if rank.index else [40, 40, 0])


@on_ranks(4, across=False)
def test_options_recomputation_and_release(rank, tmp_path):
    import ferry_ep.transformers

    ferry_ep.transformers.register("small", max_tokens=8, timeout=60)
    model, plain = both(rank, tmp_path, "mixtral", name="small", fsdp_size=4, ep_size=4)
    model.gradient_checkpointing_enable(
        {"use_reentrant": False, "context_fn": ferry_ep.nn.keep_exchange_results}
    )
    assert ferry_ep.transformers.exchanges(model) == []
    backward(rank, model, plain)
    assert_same_gradients(model, plain)
    (exchange,) = ferry_ep.transformers.exchanges(model)
    assert exchange.stats()["dispatches"] == 4  # For each layer one forward, and one backward.
    with rank.exchange(12, 32, 2, max_tokens=8) as like:
        assert exchange.window_bytes == like.window_bytes

    exchange = weakref.ref(exchange)
    del model
    gc.collect()
    assert exchange() is None


@needs("accelerate")
@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_trainer_logs_the_unsharded_losses(rank, tmp_path):
    model, plain = both(rank, tmp_path, "mixtral", fsdp_size=3, ep_size=3)
    with as_under_torchrun(rank):
        trainer = trainer_for(model, tmp_path, 3, save_only_model=True)
        trainer.train()
    assert logged(trainer) == pytest.approx(train_alone(plain, 3), rel=1e-3)
    assert_same_weights(load(tmp_path / "checkpoint-3"), plain)


@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_misuse_is_explained(rank):
    import ferry_ep.transformers

    for call, message in [
        (lambda: ferry_ep.transformers.register(timeot=3), "an option is 'timeot'; use .*\"timeout\""),
        (lambda: ferry_ep.transformers.register(max_tokens="8"), "max_tokens is '8'"),
        (lambda: ferry_ep.transformers.register(None), "name is None"),
        (lambda: ferry_ep.transformers.exchanges(build("mixtral")), "does not use Ferry"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with mock.patch.dict(sys.modules, {"transformers.distributed.expert_parallel": None}):
        del sys.modules["ferry_ep.transformers"]
        with pytest.raises(ImportError, match=r"install transformers>=5\.27"):
            importlib.import_module("ferry_ep.transformers")


@ONLY_ON_CPU
@pytest.mark.parametrize("kind", ["deepseek_v3", "nemotron_h", "qwen2_moe"])
@on_ranks(3, across=False)
def test_other_architectures_match(rank, kind, tmp_path):
    """Grouped routing with shared experts, experts without a gate, and a gated shared expert."""
    sweep = program("scripts/sweep_architectures.py")
    with as_under_torchrun(rank):
        assert sweep.check(kind, str(tmp_path)) == (sweep.MATCHES, sweep.MATCHES)


@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_the_benchmark_gets_the_results_of_the_default_exchange(rank, tmp_path):
    bench, printed = program("scripts/bench_training.py"), io.StringIO()
    sizes = "--ranks=3 --hidden=32 --intermediate=16 --experts=6 --topk=2 --tokens=8 --layers=1 --repeats=1"
    options = bench.parse(["step", "--device=cpu", *sizes.split()])
    with as_under_torchrun(rank), contextlib.redirect_stdout(printed):
        if rank.index == 0:
            bench.write_model(options, tmp_path)
        dist.barrier()
        bench.time_steps(options, tmp_path)
    results = [float(value) for value in re.findall(r"result (\S+)", printed.getvalue())]
    assert len(results) == (0 if rank.index else 4)
    assert results[::2] == pytest.approx(results[1::2], rel=1e-3)


@on_ranks(4, across=False)
def start_the_example(rank, folder):
    finetune = program("examples/finetune.py")
    if rank.index == 0:
        finetune.small_model().save_pretrained(folder / "initial")
    dist.barrier()
    with as_under_torchrun(rank):
        assert [step for step, _ in finetune.finetune(folder / "initial", folder, 2, ep_size=2)] == [0, 1]


@pytest.fixture
def started(device, pools, tmp_path):
    start_the_example(device=device, pools=pools, folder=tmp_path)
    return tmp_path


@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_the_example_resumes_on_fewer_ranks_and_exports(rank, started):
    finetune = program("examples/finetune.py")
    with as_under_torchrun(rank):
        got = dict(finetune.finetune("unused", started, 4, ep_size=3))

    plain, want = finetune.small_model(), {}
    optimiser = finetune.optimiser_for(plain)
    for step in range(4):
        loss = plain(finetune.batch(step), labels=finetune.batch(step)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), finetune.MAX_NORM)
        optimiser.step()
        optimiser.zero_grad()
        want[step] = loss.item()
    assert got == pytest.approx({step: want[step] for step in (2, 3)}, rel=1e-5)
    assert_same_weights(load(started / "export"), plain)


@on_ranks(3, across=False)
def test_the_benchmark_times_a_layer_with_and_without_balancing(rank, tmp_path):
    bench, printed = program("scripts/bench_training.py"), io.StringIO()
    sizes = "--ranks=3 --hidden=32 --intermediate=8 --experts=6 --topk=1 --tokens=256 --repeats=1"
    with contextlib.redirect_stdout(printed):
        bench.time_balancing(
            bench.parse(["balance", f"--device={rank.device.type}", *sizes.split()]), tmp_path
        )
    if rank.index == 0:
        before, after = map(
            float, re.search(r"zipf routing, load (\S+) and (\S+)", printed.getvalue()).groups()
        )
        assert after < before
        assert printed.getvalue().count("times as fast") == 2


@ONLY_ON_CPU
@on_ranks(3, across=False)
def test_balancing_needs_only_the_argument(rank, tmp_path):
    import ferry_ep.transformers

    ferry_ep.transformers.register("balanced", spare_experts=2, timeout=60)
    model, plain = both(rank, tmp_path, "gpt_oss", name="balanced", fsdp_size=3, ep_size=3)
    with mock.patch.object(Replicator, "send", autospec=True, side_effect=Replicator.send) as send:
        backward(rank, model, plain)
    assert gathered(torch.tensor([call.args[-1] for call in send.call_args_list])).any()  # The slots in use.
    assert_same_gradients(model, plain)
    model.config._experts_implementation_internal = "sonicmoe"
    with pytest.raises(ValueError, match=r"spare_experts is 2, but the experts of .*GptOssExperts"):
        backward(rank, model, plain)
