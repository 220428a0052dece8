"""scikit-build-core's hooks, which also give an isolated build the libraries of the plugins asked for."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]]
LIBRARIES = {"FERRY_NVSHMEM": "nvshmem", "FERRY_GIN": "nccl"}


def _define(settings: Settings, name: str) -> str:
    return str(settings.get(f"cmake.define.{name}", ""))


def _cuda_major(settings: Settings) -> str | None:
    """Of the nvcc that Cuda.cmake finds."""
    homes = [f"{home}/bin/nvcc" for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if home]
    for name in (_define(settings, "CMAKE_CUDA_COMPILER"), os.environ.get("CUDACXX"), "nvcc", *homes):
        if name and shutil.which(name):
            release = re.search(r"release (\d+)", subprocess.check_output([name, "--version"], text=True))
            return release[1] if release else None
    return None


def _libraries(settings: Settings) -> list[str]:
    wanted = [
        library
        for option, library in LIBRARIES.items()
        if _define(settings, option).upper() in ("1", "ON", "TRUE", "YES")
        and not _define(settings, f"{option}_ROOT")
    ]
    if not wanted or not (major := _cuda_major(settings)):
        return []
    # One that torch has installed already is the one that will run, so it is the one to build against.
    site = Path(sysconfig.get_path("purelib"))
    missing = [name for name in wanted if not any(site.glob(f"nvidia_{name}_cu{major}-*.dist-info"))]
    return [f"nvidia-{name}-cu{major}" for name in missing]


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _libraries(config_settings or {})


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _libraries(config_settings or {})
