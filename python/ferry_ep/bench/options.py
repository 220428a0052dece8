"""The options that `ferry bench`, `ferry doctor` and `ferry plan` share, and their defaults."""

import argparse
import math
import os
from dataclasses import dataclass, fields
from typing import Any, Final

import torch

from .. import _ownership, built_with_cuda, window_bytes_for
from .._native import RoutingDistribution, check_transport

# hidden, experts, top-k
PRESETS: Final = {"deepseek-v3": (7168, 256, 8), "qwen3-moe": (4096, 128, 8), "gpt-oss": (2880, 128, 4)}
ROUTINGS: Final = {each.name.lower().replace("_", "-"): each for each in RoutingDistribution}


@dataclass(frozen=True)
class Workload:
    """The options that decide each rank's batch."""

    device: str
    ranks: int
    tokens: int
    hidden: int
    experts: int
    topk: int
    routing: str
    seed: int

    @property
    def experts_per_rank(self) -> int:
        return _ownership.experts_per_rank(self.experts, self.ranks)

    def is_token_in_rank(self, ids: torch.Tensor) -> torch.Tensor:
        blank = ids.new_zeros((len(ids), self.ranks), dtype=torch.bool)
        return blank.scatter_(1, ids // self.experts_per_rank, True)


@dataclass(frozen=True)
class Options(Workload):
    calls: int
    runs: int
    timeout: float
    json: bool = False
    num_sms: int | None = None
    baseline: bool = False
    ranks_per_node: int | None = None
    transport: str = "auto"
    decode: bool = False
    plot: str | None = None
    link_delay: float = 0.0
    spare_experts: int = 0
    expert_bytes: int = 0


def add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of a command that starts ranks."""
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")
    add("--ranks", type=int, metavar="N", help="default: one per GPU and at minimum 2, or the launcher's")
    add("--ranks-per-node", type=int, metavar="N", help="splits a machine into nodes; default: as discovered")
    add(
        "--transport",
        default="auto",
        metavar="NAME",
        help="between nodes: auto, libfabric[:PROVIDER], nixl[:BACKEND], nvshmem or gin; default: auto",
    )
    add("--timeout", type=float, default=60.0, help="seconds to wait for a peer; default: %(default)s")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--preset", choices=PRESETS, default="deepseek-v3", help="the model's shape; default: %(default)s")
    add("--hidden", type=int, metavar="H", help="overrides the preset")
    add("--experts", type=int, metavar="E", help="overrides the preset")
    add("--topk", type=int, metavar="K", help="overrides the preset")
    add("--routing", choices=ROUTINGS, default="uniform", help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def choose_device(asked: str | None) -> str:
    if asked == "cpu":
        return asked
    if built_with_cuda() and torch.cuda.is_available():
        return "cuda"
    if asked is None:
        return "cpu"
    why = "torch finds no GPU" if built_with_cuda() else "this build of Ferry is CPU-only"
    raise ValueError(f"--device is cuda, but {why}; use --device cpu")


def choose_ranks(asked: int | None, gpus: int) -> int:
    if not under_torchrun():
        return max(gpus, 2) if asked is None else asked
    ranks = int(os.environ["WORLD_SIZE"])
    if asked not in (None, ranks):
        raise ValueError(f"--ranks is {asked}, but the launcher started {ranks}; leave it out")
    return ranks


def given(
    arguments: argparse.Namespace, name: str, default: int, minimum: int = 1, maximum: float = math.inf
) -> int:
    value: int | None = getattr(arguments, name)
    if value is not None and not minimum <= value <= maximum:
        remedy = f"{minimum} or more" if value < minimum else f"at most {maximum}"
        raise ValueError(f"--{name.replace('_', '-')} is {value}; use {remedy}")
    return default if value is None else value


def values_for(kind: type[Workload], arguments: argparse.Namespace, **resolved: Any) -> dict[str, Any]:
    """The values that the command line has for the fields of `kind`, unless `resolved` has others."""
    names = {field.name for field in fields(kind)}
    return {name: value for name, value in vars(arguments).items() if name in names} | resolved


def model_of(arguments: argparse.Namespace, ranks: int, tokens: int) -> dict[str, Any]:
    """The arguments of `add_model_arguments` that are numbers, within the library's limits."""
    preset = zip(("hidden", "experts", "topk"), PRESETS[arguments.preset], strict=True)
    hidden, experts, topk = (given(arguments, name, default) for name, default in preset)
    window_bytes_for(ranks, experts, hidden, topk, max(tokens, 1))
    if topk > experts:
        raise ValueError(f"--topk is {topk}; use at most the {experts} of --experts")
    return {
        "hidden": hidden,
        "experts": experts,
        "topk": topk,
        "seed": given(arguments, "seed", 0, minimum=0),
    }


def check_rank_arguments(arguments: argparse.Namespace) -> None:
    check_transport(arguments.transport, "--transport")
    given(arguments, "ranks_per_node", 0)
    if not 0 < arguments.timeout <= 1e6:
        raise ValueError(f"--timeout is {arguments.timeout}; use seconds above 0, up to 1000000")
