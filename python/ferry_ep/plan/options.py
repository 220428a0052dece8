"""The command line of `ferry plan`."""

import argparse
import math
from dataclasses import dataclass
from typing import Final

from .._outputs import FORMATS
from ..bench.options import add_model_arguments, given, given_up_to, model_shape

_MAX_NICS: Final = 1024


@dataclass(frozen=True)
class Options:
    ranks: int
    ranks_per_node: int
    nics_per_node: int
    link_gb_per_s: float
    nic_gbit_per_s: float
    device: str
    gpu_direct: bool
    push: bool
    tokens: int
    max_tokens: int
    hidden: int
    experts: int
    topk: int
    routing: str
    seed: int
    layout: str
    quantize: str | None
    decode: bool
    rank_partials: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--nodes", type=int, metavar="N", help="default: 1")
    size.add_argument(
        "--ranks", type=int, metavar="N", help="in place of --nodes; the last node may be smaller"
    )
    add("--gpus-per-node", "--ranks-per-node", type=int, metavar="N", help="default: 8")
    add("--nics-per-node", type=int, metavar="N", help="default: one per GPU")
    add("--link-gb-per-s", type=float, default=450.0, metavar="R", help="a GPU's, one way; default: 450")
    add("--nic-gbit-per-s", type=float, default=400.0, metavar="R", help="a NIC's, one way; default: 400")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default: %(default)s")
    add("--no-gpu-direct", action="store_true", help="the NICs write to host memory, as with tcp")
    add("--push", action="store_true", help="senders write small batches to their peers, as without NVLink")
    add("--tokens", type=int, metavar="T", help="per rank; default: 4096, or 128 for --decode")
    add("--max-tokens", type=int, metavar="T", help="sizes the window; default: --tokens")
    add_model_arguments(parser)
    add("--layout", choices=("expert", "rank"), default="expert", help="default: %(default)s")
    add("--quantize", choices=FORMATS, help="the format that dispatch quantises its BF16 rows to")
    add("--decode", action="store_true", help="dispatch has a capacity, so a small batch is low-latency")
    add("--rank-partials", action="store_true", help="as in combine")


def _rate(arguments: argparse.Namespace, name: str) -> float:
    value: float = getattr(arguments, name)
    if not 1e-6 <= value < math.inf:
        raise ValueError(f"--{name.replace('_', '-')} is {value}; use a finite rate of 0.000001 or more")
    return value


def resolve(arguments: argparse.Namespace) -> Options:
    per_node = given(arguments, "gpus_per_node", 8)
    ranks = given(arguments, "ranks", given(arguments, "nodes", 1) * per_node)
    per_node = min(per_node, ranks)
    tokens = given(arguments, "tokens", 128 if arguments.decode else 4096)
    max_tokens = given(arguments, "max_tokens", tokens)
    hidden, experts, topk = model_shape(arguments, ranks, max(tokens, max_tokens))
    return Options(
        ranks=ranks,
        ranks_per_node=per_node,
        nics_per_node=given_up_to(arguments, "nics_per_node", per_node, _MAX_NICS),
        link_gb_per_s=_rate(arguments, "link_gb_per_s"),
        nic_gbit_per_s=_rate(arguments, "nic_gbit_per_s"),
        device=arguments.device,
        gpu_direct=not arguments.no_gpu_direct,
        push=arguments.push,
        tokens=tokens,
        max_tokens=max_tokens,
        hidden=hidden,
        experts=experts,
        topk=topk,
        routing=arguments.routing,
        seed=given(arguments, "seed", 0, minimum=0),
        layout=arguments.layout,
        quantize=arguments.quantize,
        decode=arguments.decode,
        rank_partials=arguments.rank_partials,
    )
