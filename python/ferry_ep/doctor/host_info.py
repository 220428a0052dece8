"""What one rank can find out about its host without an exchange."""

import contextlib
import os
import platform
import resource
from importlib.metadata import version
from pathlib import Path
from typing import Any, Final

import torch

from .. import Error, _native, built_with_cuda

_CAP_IPC_LOCK: Final = 14


def host() -> dict[str, Any]:
    return {
        "name": platform.node(),
        "id": _native.host_id(),
        "ferry": version("ferry-ep"),
        "built_with_cuda": built_with_cuda(),
        "torch": str(torch.__version__),
        "cores": len(os.sched_getaffinity(0)),
    }


def settings() -> dict[str, Any]:
    known = _native.settings()
    for setting in known:
        # The library checks this one only when it needs it.
        if setting["name"] == "FERRY_TRANSPORT" and setting["is_set"]:
            try:
                _native.check_transport(setting["value"], setting["name"])
            except ValueError as error:
                setting["problem"] = str(error)
    return {"known": known, "unknown": _native.unknown_settings()}


def _soft_limit(which: int) -> int | None:
    soft = resource.getrlimit(which)[0]
    return None if soft == resource.RLIM_INFINITY else soft


def _may_lock_beyond_the_limit() -> bool:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("CapEff:"):
                return bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False


def limits() -> dict[str, Any]:
    """None stands for no limit."""
    shm_bytes = shm_free_bytes = 0
    with contextlib.suppress(OSError):
        shm = os.statvfs("/dev/shm")
        shm_bytes, shm_free_bytes = shm.f_blocks * shm.f_frsize, shm.f_bavail * shm.f_frsize
    return {
        "locked_bytes": _soft_limit(resource.RLIMIT_MEMLOCK),
        "cap_ipc_lock": _may_lock_beyond_the_limit(),
        "shm_bytes": shm_bytes,
        "shm_free_bytes": shm_free_bytes,
        "file_bytes": _soft_limit(resource.RLIMIT_FSIZE),
        "address_space_bytes": _soft_limit(resource.RLIMIT_AS),
        "open_files": _soft_limit(resource.RLIMIT_NOFILE),
    }


def gpus() -> dict[str, Any]:
    visible, why_none = [], ""
    try:
        visible = _native.gpus()
    except Error as error:
        why_none = str(error)
    return {
        "visible": visible,
        "why_none": why_none,
        "host_has_driver": Path("/dev/nvidiactl").exists(),
        "torch_can_use": torch.cuda.is_available(),
    }


def rails(transport: dict[str, Any], host_gpus: list[str], local_rank: int) -> dict[str, Any]:
    """The NICs of `transport` that a rank would send through first."""
    by_name = {nic["name"]: nic for nic in transport["nics"]}
    try:
        nics = [by_name[name] for name in _native.rails_of_rank(host_gpus, local_rank, transport["nics"])]
    except Error as error:
        return {"nics": [], "far": [], "problem": str(error)}
    gpu = host_gpus[local_rank]
    placed = [nic for nic in nics if gpu and nic["pci"] and not _native.why_topology_unknown()]
    return {
        "nics": [nic["name"] for nic in nics],
        "far": [nic["name"] for nic in placed if _native.nearness(gpu, nic["pci"]) == 0],
        "problem": "",
    }
