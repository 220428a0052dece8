"""What to measure: the command line, and the defaults that depend on the machine."""

import argparse
import os
from dataclasses import dataclass
from typing import Final

import torch

from .. import built_with_cuda, window_bytes_for
from . import mps

# hidden, experts, top-k
PRESETS: Final = {"deepseek-v3": (7168, 256, 8), "qwen3-moe": (4096, 128, 8), "gpt-oss": (2880, 128, 4)}
ROUTINGS: Final = ("uniform", "group-limited", "skewed")


@dataclass(frozen=True)
class Options:
    device: str
    ranks: int
    tokens: int
    hidden: int
    experts: int
    topk: int
    routing: str
    num_sms: int | None
    calls: int
    runs: int
    baseline: bool
    seed: int
    timeout: float
    json: bool
    ranks_per_node: int | None = None
    transport: str = "auto"
    decode: bool = False

    @property
    def experts_per_rank(self) -> int:
        return -(-self.experts // self.ranks)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--decode", action="store_true", help="small batches: each half of a call, and graph replays")
    add("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    add("--ranks", type=int, metavar="N", help="default: one per GPU and at least 2, or torchrun's")
    add("--ranks-per-node", type=int, metavar="N", help="cuts a machine into nodes; default: as discovered")
    add("--transport", default="auto", metavar="NAME", help="between nodes, such as libfabric:tcp")
    add(
        "--tokens",
        type=int,
        metavar="T",
        help="per rank; default: 4096 on GPUs, 1024 on CPU, 128 for --decode",
    )
    add("--preset", choices=PRESETS, default="deepseek-v3", help="the model's shape; default: %(default)s")
    add("--hidden", type=int, metavar="H", help="overrides the preset")
    add("--experts", type=int, metavar="E", help="overrides the preset")
    add("--topk", type=int, metavar="K", help="overrides the preset")
    add("--routing", choices=ROUTINGS, default="uniform", help="default: %(default)s")
    add("--num-sms", type=int, metavar="S", help="per rank; default: what fills the link, 16 for --decode")
    add("--calls", type=int, help="per timed run; default: 10 on GPUs, 3 on CPU")
    add("--runs", type=int, default=5, help="a figure is their median; default: %(default)s")
    add("--no-baseline", action="store_true", help="skip the baseline")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--timeout", type=float, default=60.0, help="seconds to wait for a peer; default: %(default)s")
    add("--json", action="store_true", help="print one JSON object in place of the table")


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _choose_device(asked: str | None) -> str:
    if asked == "cpu":
        return asked
    if built_with_cuda() and torch.cuda.is_available():
        return "cuda"
    if asked is None:
        return "cpu"
    why = "torch finds no GPU" if built_with_cuda() else "this build of Ferry is CPU-only"
    raise ValueError(f"--device is cuda, but {why}; use --device cpu")


def _choose_ranks(asked: int | None, gpus: int) -> int:
    if not under_torchrun():
        return max(gpus, 2) if asked is None else asked
    ranks = int(os.environ["WORLD_SIZE"])
    if asked not in (None, ranks):
        raise ValueError(f"--ranks is {asked}, but torchrun started {ranks}; leave it out")
    return ranks


def resolve(arguments: argparse.Namespace) -> Options:
    def given(name: str, default: int, least: int = 1) -> int:
        value: int | None = getattr(arguments, name)
        if value is not None and value < least:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; use {least} or more")
        return default if value is None else value

    device = _choose_device(arguments.device)
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    ranks = _choose_ranks(arguments.ranks, gpus)
    # Ranks that can only take turns on a GPU lose milliseconds at each wait.
    tokens = 1024 if device == "cpu" else 4096 if ranks <= gpus or mps.available() else 128
    hidden, experts, topk = PRESETS[arguments.preset]
    options = Options(
        device=device,
        ranks=ranks,
        tokens=given("tokens", 128) if arguments.decode else given("tokens", tokens, least=0),
        hidden=given("hidden", hidden),
        experts=given("experts", experts),
        topk=given("topk", topk),
        routing=arguments.routing,
        num_sms=given("num_sms", 0) or None,
        calls=given("calls", 10 if device == "cuda" else 3),
        runs=given("runs", 5),
        baseline=not arguments.no_baseline,
        seed=given("seed", 0, least=0),
        timeout=arguments.timeout,
        json=arguments.json,
        ranks_per_node=given("ranks_per_node", 0) or None,
        transport=arguments.transport,
        decode=arguments.decode,
    )
    window_bytes_for(ranks, options.experts, options.hidden, options.topk, max(options.tokens, 1))
    if options.topk > options.experts:
        raise ValueError(f"--topk is {options.topk}; use at most the {options.experts} of --experts")
    if not 0 < options.timeout <= 1e6:
        raise ValueError(f"--timeout is {options.timeout}; use seconds above 0, up to 1000000")
    return options
