"""The `ferry` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Final

from . import Error, built_with_cuda
from .bench import launch as bench_launch
from .bench import options as bench_options
from .doctor import launch as doctor_launch
from .doctor import options as doctor_options
from .plan import estimate as plan_estimate
from .plan import options as plan_options
from .plan import report as plan_report


def _bench(arguments: argparse.Namespace) -> int:
    return bench_launch.launch(bench_options.resolve(arguments))


def _doctor(arguments: argparse.Namespace) -> int:
    return doctor_launch.launch(doctor_options.resolve(arguments))


def _plan(arguments: argparse.Namespace) -> int:
    plan = plan_estimate.estimate(plan_options.resolve(arguments))
    print(json.dumps(plan) if arguments.json else plan_report.table(plan))
    return 0


_COMMANDS: Final = {
    "bench": (
        "Check and time dispatch and combine, beside a baseline in plain torch.",
        bench_options.add_arguments,
        _bench,
    ),
    "doctor": (
        "Check the GPUs, the network and the settings, and try an exchange between the ranks.",
        doctor_options.add_arguments,
        _doctor,
    ),
    "plan": (
        "Estimate the memory and the payload on each link for a model and a cluster, without running it.",
        plan_options.add_arguments,
        _plan,
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ferry", description="Expert-parallel dispatch and combine.")
    build = "CUDA and CPU" if built_with_cuda() else "CPU-only: built without nvcc"
    parser.add_argument("--version", action="version", version=f"ferry {version('ferry-ep')} ({build})")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, add_arguments, run) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object in place of the text")
        command.set_defaults(run=run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ValueError as error:
        commands.choices[arguments.command].error(str(error))
    except Error as error:
        print(f"ferry {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
