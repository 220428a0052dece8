"""What the buffers of DeepEP 2 and 2.5 share: their set-up, their domains, a barrier and their end."""

import contextlib
from typing import Any

import torch

from ferry_ep.backend import adapt_group, checks, default_timeout

from .. import _domains
from .._arguments import public_call
from .._connection import DEEP_EP_TIMEOUT_SECONDS
from .._streams import StreamBuffer

__all__ = ["BufferBase"]


class BufferBase(StreamBuffer):
    def __init__(
        self,
        group: Any,
        num_bytes: int,
        num_gpu_timeout_secs: float | None,
        explicitly_destroy: bool,
        allow_hybrid_mode: bool = True,
        **options: Any,
    ) -> None:
        """Collective. `options` are those of `connect`."""
        self.explicitly_destroy, self.allow_hybrid_mode = explicitly_destroy, allow_hybrid_mode
        if num_gpu_timeout_secs is None:
            self._timeout = default_timeout(DEEP_EP_TIMEOUT_SECONDS)
        else:
            self._timeout = checks.seconds("num_gpu_timeout_secs", num_gpu_timeout_secs)
        backend = self._connect(group, num_bytes, self._timeout, **options).backend
        _domains.remember(group, backend.nodes)
        self.rank_idx, self.num_ranks = backend.rank, backend.ranks
        self.num_rdma_ranks, self.num_nvlink_ranks = _domains.physical(backend.nodes)
        self.num_scaleout_ranks, self.num_scaleup_ranks = _domains.logical(backend.nodes, allow_hybrid_mode)
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(backend.rank, self.num_scaleup_ranks)

    @public_call
    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise ValueError("explicitly_destroy is False; pass True to the constructor, or drop the buffer")
        self._release()

    @public_call
    def barrier(
        self,
        wait_comm_stream: bool = True,
        with_cpu_sync: bool = False,
        sequential: bool = True,
        context_idx: int | None = None,
    ) -> None:
        """On the device. With `with_cpu_sync`, the host waits for the whole device before it and after it."""
        self._barrier(wait_comm_stream, with_cpu_sync)

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def print_memory_usage(self) -> None:
        held = self._backend.window_bytes() / (1 << 20)
        print(f"Rank {self.rank_idx} of {self.num_ranks}: Ferry's exchange holds {held:.1f} MiB", flush=True)

    def _barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """On the device. With `with_cpu_sync`, the host waits for the whole device before it and after it."""
        backend = self._backend
        if with_cpu_sync and backend.on_gpu:
            torch.cuda.synchronize(backend.device)
        with self._scope() if use_comm_stream else contextlib.nullcontext():
            backend.barrier()
        if with_cpu_sync and backend.on_gpu:
            torch.cuda.synchronize(backend.device)

    def _require_equal(self, **values: object) -> None:
        adapt_group(self.group).require_equal(**values)

    def _release(self) -> None:
        exchange, self.runtime = self.runtime, None
        if exchange is not None:
            exchange.close()
