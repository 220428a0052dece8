"""Measures a Hugging Face MoE model under transformers' expert parallelism, with ranks on this host.

python scripts/bench_training.py step    # A training step through Ferry, and through the default exchange.
python scripts/bench_training.py memory  # A rank's peak host memory while the model loads.
python scripts/bench_training.py balance # One layer of ferry_ep.nn, with and without spare slots.

The model is a Qwen3-MoE with random weights. On a GPU its experts have the sizes of Qwen3-30B-A3B's.
"""

import argparse
import contextlib
import datetime
import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig, expert_parallel, mixin

import ferry_ep.nn
import ferry_ep.transformers
from ferry_ep.bench import mps
from ferry_ep.bench.inputs import make_routing
from ferry_ep.bench.options import Workload

SIZES = {
    "cuda": {"ranks": 4, "hidden": 2048, "intermediate": 768, "experts": 128, "topk": 8, "tokens": 4096},
    "cpu": {"ranks": 2, "hidden": 512, "intermediate": 192, "experts": 32, "topk": 8, "tokens": 512},
}
VOCABULARY, MAX_SEQUENCE_LENGTH = 2048, 1024
Options = argparse.Namespace


def parse(arguments: list[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["step", "memory", "balance"])
    parser.add_argument(
        "--device", choices=list(SIZES), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    for name in SIZES["cpu"]:
        parser.add_argument(
            f"--{name}", type=int, help=f"{SIZES['cuda'][name]}, or on CPU {SIZES['cpu'][name]}"
        )
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--spare-experts", type=int, default=2, help="for balance; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="for balance: decides which experts are hot")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="bfloat16, or on CPU float32")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs, after two that are not")
    parser.add_argument(
        "--no-fsdp", action="store_true", help="neither shard nor average the other parameters"
    )
    parser.add_argument(
        "--through-host", action="store_true", help="copy the default exchange's rows for gloo"
    )
    parser.add_argument("--timeout", type=int, default=300, help="seconds for each start of the ranks")
    options = parser.parse_args(arguments)
    options.dtype = getattr(torch, options.dtype or ("float32" if options.device == "cpu" else "bfloat16"))
    for name, value in SIZES[options.device].items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    for name in (*SIZES["cpu"], "layers", "spare_experts", "repeats", "timeout"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} is {getattr(options, name)}; use 1 or more")
    if options.ranks < 2 or options.experts % options.ranks:
        parser.error(f"--ranks is {options.ranks}; use 2 or more that divide the {options.experts} experts")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but there is no GPU; use cpu")
    options.sharing = options.device == "cuda" and options.ranks > torch.cuda.device_count()
    # Gloo is named for each device, or a mesh would take NCCL, which refuses ranks that share a GPU.
    options.backend = (
        "gloo" if options.device == "cpu" else "cpu:gloo,cuda:gloo" if options.sharing else "nccl"
    )
    return options


def write_model(options: Options, folder: Path) -> None:
    heads = max(1, options.hidden // 128)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=VOCABULARY,
        hidden_size=options.hidden,
        num_hidden_layers=options.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        num_experts=options.experts,
        num_experts_per_tok=options.topk,
        moe_intermediate_size=options.intermediate,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=options.dtype)
    model.save_pretrained(folder)
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(
        f"{options.ranks} ranks on {torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}, "
        f"{options.backend}, {'no FSDP' if options.no_fsdp else 'FSDP'}; torch {torch.__version__}, "
        f"transformers {transformers.__version__}\n{options.layers} layers, hidden {options.hidden}, "
        f"{options.experts} experts of {options.intermediate}, top-{options.topk}, {options.dtype}: "
        f"{size / 1e6:.0f} MB, or {size / 1e6 / options.ranks:.0f} MB a rank",
        flush=True,
    )


def load(options: Options, folder: Path, exchange: str) -> Any:
    config = DistributedConfig(fsdp_size=options.ranks, ep_size=options.ranks, ep_implementation=exchange)
    without_fsdp = mock.patch.object(mixin, "apply_fully_sharded_data_parallelism", lambda model, *_: model)
    with without_fsdp if options.no_fsdp else contextlib.nullcontext():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()


def max_over_ranks(value: float, options: Options) -> float:
    values = torch.tensor([value], device="cuda" if options.backend == "nccl" else "cpu")
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def route_default_through_host() -> None:
    """As the baseline of `ferry bench` does, for a gloo that takes no GPU memory."""
    counts, rows = expert_parallel.all_to_all_single, expert_parallel.all_to_all_single_autograd

    def exchange_counts(received: torch.Tensor, sent: torch.Tensor, group: Any) -> None:
        counts(on_host := received.cpu(), sent.cpu(), group=group)
        received.copy_(on_host)

    expert_parallel.all_to_all_single = exchange_counts
    expert_parallel.all_to_all_single_autograd = lambda x, *rest: rows(x.cpu(), *rest).clone().to(x.device)


def workloads(options: Options, model: Any) -> dict[str, Callable[[], torch.Tensor]]:
    """Each returns a number that must not depend on the exchange."""
    random = torch.Generator().manual_seed(dist.get_rank())
    length = min(options.tokens, MAX_SEQUENCE_LENGTH)
    ids = torch.randint(VOCABULARY, (options.tokens // length, length), generator=random).to(options.device)
    x = torch.randn(ids.numel(), options.hidden, generator=random).to(options.device, options.dtype)
    weights, chosen = (
        torch.rand(len(x), options.experts, generator=random).to(options.device).topk(options.topk)
    )
    weights = weights.to(options.dtype)
    groups: dict[Any, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimiser = torch.optim.AdamW([{"params": group} for group in groups.values()], lr=1e-5, fused=True)

    def step() -> torch.Tensor:
        loss: torch.Tensor = model(ids, labels=ids).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    def experts() -> torch.Tensor:
        tokens = x.detach().requires_grad_()
        model.model.layers[0].mlp.experts(tokens, chosen, weights.detach().requires_grad_()).backward(x)
        optimiser.zero_grad()
        assert tokens.grad is not None
        return tokens.grad.float().norm()

    return {"training step": step, "one layer's experts, forward and backward": experts}


def time_steps(options: Options, folder: Path) -> None:
    if options.through_host:
        route_default_through_host()
    ferry_ep.transformers.register(max_tokens=options.tokens, timeout=options.timeout)
    work = {name: workloads(options, load(options, folder, name)) for name in ("ferry", "auto")}
    default = "default through the host" if options.through_host else "default"
    for title in work["ferry"]:
        runs = {"Ferry": work["ferry"][title], default: work["auto"][title]}
        compare(options, title, runs)


def compare(
    options: Options, title: str, runs: dict[str, Callable[[], torch.Tensor]], calls: int = 1
) -> None:
    """Times two ways to the same result. Each sample is the mean of so many calls."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    results = {}
    # In turns, so that a change in the machine's load affects both.
    for _ in range(2 + options.repeats):
        for name, run in runs.items():
            max_over_ranks(0, options)
            if calls > 1:
                run().item()  # The ranks leave this together, unlike the barrier.
            start = time.perf_counter()
            results[name] = [run() for _ in range(calls)][-1].item()  # Waits for the device.
            times[name].append(max_over_ranks(time.perf_counter() - start, options) * 1e3 / calls)
    first, second = runs
    if not abs(results[first] - results[second]) <= 0.02 * abs(results[second]):
        sys.exit(f"{title}: the results differ: {results}")
    report(f"{title}, {options.tokens} tokens a rank, median (range) of the slowest rank:")
    medians = {name: statistics.median(each[2:]) for name, each in times.items()}
    for name in runs:
        spread = f"({min(times[name][2:]):.1f} to {max(times[name][2:]):.1f})"
        report(f"  {name:25} {medians[name]:8.1f} ms {spread:22} result {results[name]:.5g}")
    report(f"  {first} is {medians[second] / medians[first]:.3f} times as fast")


def time_balancing(options: Options, _folder: Path) -> None:
    shape = options.experts, options.hidden, options.topk, options.tokens, options.device
    size = 3 * options.hidden * options.intermediate * options.dtype.itemsize
    random = torch.Generator().manual_seed(dist.get_rank())
    x = torch.randn(options.tokens, options.hidden, generator=random).to(options.device, options.dtype)
    weights = torch.rand(options.tokens, options.topk, generator=random).to(options.device)

    if options.device == "cuda":
        report(f"A rank has {torch.cuda.get_device_properties().multi_processor_count} SMs.")

    def passes(experts: ferry_ep.nn.Experts, ids: torch.Tensor) -> torch.Tensor:
        experts.zero_grad()
        tokens = x.detach().requires_grad_()
        experts(tokens, ids, weights.detach().requires_grad_()).backward(x)
        assert tokens.grad is not None
        return tokens.grad.float().norm()

    with (
        ferry_ep.Exchange(None, *shape, timeout=options.timeout) as plain,
        ferry_ep.Exchange(
            None, *shape, timeout=options.timeout, spare_experts=options.spare_experts, expert_bytes=size
        ) as balanced,
    ):
        layers = {}
        for name, exchange in (("Balanced", balanced), ("plain", plain)):
            torch.manual_seed(0)
            layers[name] = ferry_ep.nn.Experts(exchange, options.intermediate, options.dtype)
        for routing in ("zipf", "uniform"):
            sizes = options.ranks, options.tokens, options.hidden, options.experts, options.topk
            ids = make_routing(Workload("cpu", *sizes, routing, options.seed), dist.get_rank())
            ids = ids.to(options.device)
            before, after = (
                max_over_ranks(len(exchange.dispatch(x, ids).x) / ids.numel(), options)
                for exchange in (plain, balanced)
            )
            title = f"{routing} routing, load {before:.2f} and {after:.2f} x the mean, forward and backward"
            runs = {name: functools.partial(passes, each, ids) for name, each in layers.items()}
            # In a model the host runs ahead of the GPU, which it cannot in a single pass.
            compare(options, title, runs, calls=1 if options.device == "cpu" else 8)


def resident() -> tuple[int, int]:
    """The bytes that this process holds: its own, and those with the pages of mapped files."""
    total, of_files = (int(pages) for pages in Path("/proc/self/statm").read_text().split()[1:3])
    return (total - of_files) * os.sysconf("SC_PAGE_SIZE"), total * os.sysconf("SC_PAGE_SIZE")


def measure_loading(options: Options, title: str, run: Callable[[], object]) -> None:
    # The model's code and the device's context are no part of loading.
    importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    torch.zeros(1, device=options.device)
    samples, loaded = [resident()], threading.Event()

    def sample() -> None:
        while not loaded.wait(0.002):
            samples.append(resident())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    _model = run()
    loaded.set()
    sampler.join()
    samples.append(resident())
    own, mapped = (
        max_over_ranks((max(each) - each[0]) / 1e6, options) for each in zip(*samples, strict=True)
    )
    report(f"{title:32} peak growth of the worst rank {own:6.0f} MB; with mapped files {mapped:6.0f} MB")


def load_sharded(options: Options, folder: Path) -> None:
    measure_loading(options, 'ep_implementation="ferry"', lambda: load(options, folder, "ferry"))


def load_whole(options: Options, folder: Path) -> None:
    def run() -> object:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        ferry_ep.nn.shard_experts(model, max_tokens=16, device=options.device).close()
        return model

    measure_loading(options, "from_pretrained, shard_experts", run)


def enter(
    body: Callable[[Options, Path], None], options: Options, folder: Path, store: str, rank: int
) -> None:
    local = rank % torch.cuda.device_count() if options.device == "cuda" else rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local), WORLD_SIZE=str(options.ranks))
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // options.ranks))
    if options.device == "cuda":
        torch.cuda.set_device(local)
    transformers.logging.disable_progress_bar()
    timeout = datetime.timedelta(seconds=options.timeout)
    dist.init_process_group(options.backend, f"file://{store}", timeout, options.ranks, rank)
    body(options, folder)
    max_over_ranks(0, options)
    # Gloo's threads outlive a group that a mesh refers to, and can abort an interpreter that shuts down.
    os._exit(0)


def on_new_ranks(body: Callable[[Options, Path], None], options: Options, folder: Path) -> bool:
    """Returns whether all of them succeeded in time."""
    with tempfile.TemporaryDirectory() as store_folder:
        context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + options.timeout
        ranks = [
            context.Process(
                target=enter, args=(body, options, folder, f"{store_folder}/store", rank), daemon=True
            )
            for rank in range(options.ranks)
        ]
        for process in ranks:
            process.start()
        # A kill under MPS can break the GPU's other clients, so the ranks' own timeouts come first.
        for process in ranks:
            process.join(max(0, deadline + options.timeout - time.monotonic()))
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
    if set(codes) != {0}:
        print(f"{body.__name__} failed or timed out; the ranks' exit codes are {codes}", file=sys.stderr)
    return set(codes) == {0}


def main() -> int:
    options = parse()
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO"
    )
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or transformers would load onto a GPU.
    if options.sharing and not mps.available():
        print("warning: ranks take turns on a GPU without MPS, so the times mean little", file=sys.stderr)
    transformers.logging.disable_progress_bar()
    daemon = mps.private_daemon() if options.sharing else contextlib.nullcontext({})
    with daemon as environment, tempfile.TemporaryDirectory() as name:
        os.environ.update(environment)
        if options.what != "balance":
            write_model(options, Path(name))
        elif options.sharing:
            # Or the kernels of a full rank would borrow the SMs of the idle ones.
            sharing = -(-options.ranks // torch.cuda.device_count())
            os.environ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = f"{100 / sharing:.2f}"
        bodies = {"step": [time_steps], "memory": [load_sharded, load_whole], "balance": [time_balancing]}
        succeeded = [on_new_ranks(body, options, Path(name)) for body in bodies[options.what]]
    return int(not all(succeeded))


if __name__ == "__main__":
    sys.exit(main())
