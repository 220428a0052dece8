"""CUDA MPS, which lets the kernels of several processes run on one GPU at the same time."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_CONTROL = "nvidia-cuda-mps-control"


def running() -> bool:
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def available() -> bool:
    return running() or shutil.which(_CONTROL) is not None


@contextlib.contextmanager
def private_daemon(needed: bool = True) -> Iterator[dict[str, str]]:
    """Yields the environment for its clients; an empty one if it has started no daemon."""
    if not needed or running() or not available():
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="ferry-mps-", ignore_cleanup_errors=True) as folder:
        settings = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        environment = os.environ | settings
        if subprocess.run(
            [_CONTROL, "-d"], env=environment, stdout=subprocess.DEVNULL, check=False
        ).returncode:
            yield {}
            return
        try:
            yield settings
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run([_CONTROL], input=b"quit\n", env=environment, timeout=20, check=False)
