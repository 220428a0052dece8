"""DeepEP 2.5's `PPBuffer`."""

from typing import Any

import torch

from .._arguments import public_call
from .._pipeline import RingBuffer
from .._sizes import RDMA_BYTES

__all__ = ["PPBuffer"]


class PPBuffer(RingBuffer):
    @public_call
    def __init__(
        self,
        group: Any,
        num_max_tensor_bytes: int,
        num_max_inflight_tensors: int,
        sl_idx: int | None = None,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        """Collective."""
        super().__init__(group, 0, num_gpu_timeout_secs, explicitly_destroy)
        self._open_ring(num_max_tensor_bytes, num_max_inflight_tensors, RDMA_BYTES)

    @public_call
    def send(self, x: torch.Tensor, dst_rank_idx: int, num_sms: int | None = None) -> None:
        """On the current stream. It does not wait for the receive."""
        self._move(True, "x", x, dst_rank_idx)

    @public_call
    def recv(self, x: torch.Tensor, src_rank_idx: int, num_sms: int | None = None) -> None:
        self._move(False, "x", x, src_rank_idx)
