"""DeepEP 1's `Buffer`. One window serves both of its modes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ferry_ep import Recovery
from ferry_ep.backend import adapt_group, default_timeout, watch

from .. import _sizes
from .._arguments import at_least, public_call
from .._connection import DEEP_EP_TIMEOUT_SECONDS
from .._low_latency_fp4 import Fp4Dispatch
from .._normal import Config, NormalMode
from ..utils import EventHandle, EventOverlap


class Buffer(NormalMode, Fp4Dispatch):
    @public_call
    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        allow_nvlink_for_normal_mode: bool = True,
        direct_bytes: int = 0,
    ) -> None:
        """Collective. The window has the larger of the two sizes, up to 128 MiB.

        In low-latency mode it also holds the batches that `get_low_latency_rdma_size_hint` was asked about.
        `direct_bytes` is Ferry's own: room in the window for the two buffers of `zero_copy`.
        """
        self._reset_low_latency()
        if group is None and comm is None:
            raise ValueError(
                "group and comm are None; pass a torch.distributed group or an mpi4py communicator"
            )
        self.num_nvl_bytes = at_least("num_nvl_bytes", num_nvl_bytes, 0)
        self.num_rdma_bytes = at_least("num_rdma_bytes", num_rdma_bytes, 0)
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        size = max(self.num_nvl_bytes, self.num_rdma_bytes)
        timeout = default_timeout(DEEP_EP_TIMEOUT_SECONDS) if enable_shrink else None
        peers = comm if group is None else group
        ranks = adapt_group(peers).size
        batch = _sizes.take_hinted_batch(ranks) if low_latency_mode else None
        if batch is None and low_latency_mode and enable_shrink:  # In a graph, only small batches can skip.
            batch = _sizes.batch_within(self.num_rdma_bytes, ranks)
        if at_least("direct_bytes", direct_bytes, 0) > 0 and enable_shrink:
            raise ValueError(
                f"direct_bytes is {direct_bytes}, but with enable_shrink a failure would lose rows; pass 0"
            )
        exchange = self._connect(
            peers,
            size,
            timeout,
            batch=batch,
            auto_exclude=bool(enable_shrink),
            direct_bytes=direct_bytes,
            large_batches=self.num_nvl_bytes > 0,  # DeepEP's normal mode needs those bytes.
        )
        self._recovery = Recovery(exchange) if enable_shrink else None
        if self._recovery is not None:
            watch(self._recovery)
        self.rank, self.group_size = exchange.backend.rank, exchange.backend.ranks
        self._scratch: dict[bool, torch.Tensor] = {}

    @public_call
    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise ValueError("explicitly_destroy is False; pass True to the constructor, or drop the buffer")
        backend, recovery = self._backend, self._recovery
        self.runtime, self._scratch = None, {}
        self._reset_low_latency()
        (recovery or backend).close()

    @public_call
    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """A view of scratch memory, made at the first call. Writing to the real window would break it."""
        backend = self._backend
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        elements = total // dtype.itemsize
        wanted = at_least("offset", offset, 0) + (0 if size is None else math.prod(size))
        if wanted > elements:
            raise ValueError(f"offset and size reach element {wanted}; stay within the buffer's {elements}")
        if use_rdma_buffer not in self._scratch:
            with torch.inference_mode(False):
                self._scratch[use_rdma_buffer] = torch.zeros(total, dtype=torch.uint8, device=backend.device)
        view = self._scratch[use_rdma_buffer][: elements * dtype.itemsize].view(dtype)
        return view[offset:] if size is None else view[offset:wanted].view(size)

    @staticmethod
    @public_call
    def set_num_sms(new_num_sms: int) -> None:
        if at_least("new_num_sms", new_num_sms, 0) % 2 != 0:
            raise ValueError(f"new_num_sms is {new_num_sms}; use an even number")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 works, which it does on every device."""
        return True

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    @public_call
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        tokens = at_least("num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank, 1)
        return _sizes.low_latency_hint(at_least("num_ranks", num_ranks, 1), hidden, tokens, num_experts)
