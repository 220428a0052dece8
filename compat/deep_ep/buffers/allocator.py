"""DeepEP 2.5's plan of the tensors that a buffer will hold."""

from typing import Any

import torch

from .._arguments import at_least, public_call
from .._sizes import PAGE_BYTES, RDMA_BYTES, TMA_BYTES, align

__all__ = [
    "BufferAllocator",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
]


def get_num_allocation_alignment() -> int:
    """The size hints are multiples of this many bytes. Ferry needs none of DeepEP's alignments."""
    return PAGE_BYTES


def get_num_rdma_alignment() -> int:
    return RDMA_BYTES


def get_num_tma_alignment() -> int:
    return TMA_BYTES


class BufferAllocator:
    """Hands out meta tensors. They turn into real ones, in place, when a buffer is made from the plan."""

    def __init__(self) -> None:
        self.alignment, self.num_bytes, self.materialized = PAGE_BYTES, 0, False
        self.allocations: list[tuple[torch.Tensor, int]] = []  # Each with its offset.

    @public_call
    def allocate(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        self._check_open()
        placeholder = torch.empty(shape, dtype=dtype, device="meta")
        self.allocations.append((placeholder, self.num_bytes))
        self.num_bytes += align(placeholder.nbytes, self.alignment)
        return placeholder

    @public_call
    def materialize(self, storage: torch.Tensor) -> None:
        self._check_open()
        if (storage.dtype, storage.shape) != (torch.uint8, (self.num_bytes,)) or not storage.is_contiguous():
            raise ValueError(
                f"storage is {storage.dtype} of shape {list(storage.shape)}; pass {self.num_bytes} "
                "contiguous bytes of torch.uint8"
            )
        for placeholder, offset in self.allocations:
            memory = storage[offset:][: placeholder.nbytes]
            torch.utils.swap_tensors(placeholder, memory.view(placeholder.dtype).view(placeholder.shape))
        self.materialized = True

    def _check_open(self) -> None:
        if self.materialized:
            raise ValueError("the plan has its memory already; make a new BufferAllocator")


def planned_bytes(name: str, plan_or_bytes: Any, minimum: int) -> int:
    if not isinstance(plan_or_bytes, BufferAllocator):
        return at_least(name, plan_or_bytes, minimum)
    plan_or_bytes._check_open()
    return at_least(f"the size of {name}", plan_or_bytes.num_bytes, minimum)


def new_storage(plan_or_bytes: Any, size: int, device: torch.device) -> torch.Tensor:
    """Ferry's calls take any memory, so this is an ordinary tensor."""
    with torch.inference_mode(False):
        storage = torch.zeros(size, dtype=torch.uint8, device=device)
        if isinstance(plan_or_bytes, BufferAllocator):
            plan_or_bytes.materialize(storage)
    return storage
