"""The `ferry` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from . import Error, built_with_cuda
from .bench import launch, options


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ferry", description="Expert-parallel dispatch and combine.")
    build = "CUDA and CPU" if built_with_cuda() else "CPU-only: built without nvcc"
    parser.add_argument("--version", action="version", version=f"ferry {version('ferry-ep')} ({build})")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Check and time dispatch and combine, beside a baseline in plain torch."
    bench = commands.add_parser("bench", help=summary, description=summary)
    options.add_arguments(bench)
    arguments = parser.parse_args(argv)
    try:
        return launch.launch(options.resolve(arguments))
    except ValueError as error:
        bench.error(str(error))
    except Error as error:
        print(f"ferry bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
