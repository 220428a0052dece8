"""Host memory that the ranks of a machine share, and that their GPUs read in place."""

import contextlib
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ferry_ep.backend import Backend, adapt_group


class SharedMemory(NamedTuple):
    on_host: torch.Tensor
    on_device: torch.Tensor  # The same bytes.
    ranks: list[int]  # That share them.


def share_memory(group: Any, backend: Backend, size: int) -> SharedMemory:
    """Collective. It starts as zeros. A rank that cannot open another's memory gets its own."""
    peers = adapt_group(group)
    # A process id means the same only under one kernel, and in one namespace.
    machine = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()
    place = backend.nodes[backend.rank], machine
    with contextlib.ExitStack() as stack:
        descriptor = os.memfd_create("ferry-engram")
        stack.callback(os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        places, paths = zip(*peers.all_gather((place, f"/proc/{os.getpid()}/fd/{descriptor}")), strict=True)
        owner = places.index(place)
        try:
            descriptor = os.open(paths[owner], os.O_RDWR)
            stack.callback(os.close, descriptor)
        except OSError:
            owner = backend.rank
        on_host = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        owners = peers.all_gather(owner)  # Only now may an owner close its descriptor.
    ranks = [rank for rank, each in enumerate(owners) if each == owner]
    return SharedMemory(on_host, device_view(on_host, backend), ranks)


def device_view(on_host: torch.Tensor, backend: Backend) -> torch.Tensor:
    """The same bytes as a tensor on the device. They stay pinned while it lives."""
    return torch.as_tensor(_Registered(on_host), device=backend.device) if backend.on_gpu else on_host


class _Registered:
    """Host memory as a CUDA array. With unified addressing, a GPU reaches it at the host's address."""

    def __init__(self, memory: torch.Tensor) -> None:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0))
        weakref.finalize(self, _unregister, memory, torch.cuda.current_device()).atexit = False
        data = memory.data_ptr(), False
        self.__cuda_array_interface__ = {
            "shape": (len(memory),),
            "typestr": "|u1",
            "data": data,
            "version": 2,
        }


def _unregister(memory: torch.Tensor, device: int) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
