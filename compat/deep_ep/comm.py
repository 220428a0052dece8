"""The functions that DeepEP 2.5 shares between its buffers."""

from ._domains import get_logical_domain_size, get_physical_domain_size
from .buffers.base import BufferBase

__all__ = [
    "barrier",
    "destroy_all_managed_nccl_comm",
    "get_comm_stream",
    "get_logical_domain_size",
    "get_physical_domain_size",
]

barrier = BufferBase.barrier
get_comm_stream = BufferBase.get_comm_stream


def destroy_all_managed_nccl_comm() -> None:
    """Does nothing: a buffer holds no NCCL communicator."""
