"""The `ferry` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Final

from . import Error, built_with_cuda, plan
from .bench import launch as bench
from .bench import options as bench_options
from .doctor import launch as doctor

_SUMMARIES: Final = {
    "bench": "Check and time dispatch and combine, beside a baseline in plain torch.",
    "doctor": "Check the GPUs, the network and the settings, and try an exchange between the ranks.",
    "plan": "Estimate the memory and the payload on each link for a model and a cluster, without running it.",
}
_COMMANDS: Final = {
    "bench": (bench_options.add_arguments, bench.run),
    "doctor": (doctor.add_arguments, doctor.run),
    "plan": (plan.add_arguments, plan.run),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ferry", description="Expert-parallel dispatch and combine.")
    build = "CUDA and CPU" if built_with_cuda() else "CPU-only: built without nvcc"
    parser.add_argument("--version", action="version", version=f"ferry {version('ferry-ep')} ({build})")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, run) in _COMMANDS.items():
        command = commands.add_parser(name, help=_SUMMARIES[name], description=_SUMMARIES[name])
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
