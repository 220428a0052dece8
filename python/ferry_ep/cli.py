"""The `ferry` command. The module of each subcommand has a `SUMMARY`, `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from . import Error, built_with_cuda, plan
from .bench import launch as bench
from .doctor import launch as doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ferry", description="Expert-parallel dispatch and combine.")
    build = "CUDA and CPU" if built_with_cuda() else "CPU-only: built without nvcc"
    parser.add_argument("--version", action="version", version=f"ferry {version('ferry-ep')} ({build})")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"bench": bench, "doctor": doctor, "plan": plan}.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object in place of the text")
        command.set_defaults(run=module.run)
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
