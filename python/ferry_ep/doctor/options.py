"""The command line of `ferry doctor`, which becomes the options of the exchange that it tests."""

import argparse
from typing import Final

import torch

from .. import window_bytes_for
from ..bench.options import (
    Options,
    add_rank_arguments,
    check_rank_arguments,
    choose_device,
    choose_ranks,
    given,
    given_up_to,
)

_HIDDEN: Final = 4096
_TOPK: Final = 4
_MAX_MEGABYTES: Final = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rank_arguments(parser)
    parser.add_argument(
        "--megabytes", type=int, metavar="M", help="of each timed call; default: 64 on GPUs, 8 on CPU"
    )


def resolve(arguments: argparse.Namespace) -> Options:
    check_rank_arguments(arguments)
    # A GPU that was asked for and is missing is a finding, and not a mistake in the arguments.
    device = arguments.device or choose_device(None)
    ranks = choose_ranks(arguments.ranks, torch.cuda.device_count() if device == "cuda" else 0)
    megabytes = given_up_to(arguments, "megabytes", 64 if device == "cuda" else 8, _MAX_MEGABYTES)
    tokens = (megabytes << 20) // (_HIDDEN * torch.bfloat16.itemsize)
    window_bytes_for(ranks, ranks * _TOPK, _HIDDEN, _TOPK, tokens)
    return Options(
        device=device,
        ranks=ranks,
        tokens=tokens,
        hidden=_HIDDEN,
        experts=ranks * _TOPK,
        topk=_TOPK,
        routing="uniform",
        num_sms=None,
        calls=2,
        runs=3,
        baseline=False,
        seed=0,
        timeout=arguments.timeout,
        json=arguments.json,
        ranks_per_node=given(arguments, "ranks_per_node", 0) or None,
        transport=arguments.transport,
    )
