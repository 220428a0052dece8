"""The interfaces of DeepEP 1, DeepEP 2, DeepEP 2.5 and Hybrid-EP, implemented on Ferry."""

import torch

from . import comm
from ._domains import get_logical_domain_size, get_physical_domain_size
from ._ep_handle import EPHandle
from ._normal import Config
from .buffers.allocator import (
    BufferAllocator,
    get_num_allocation_alignment,
    get_num_rdma_alignment,
    get_num_tma_alignment,
)
from .buffers.base import BufferBase
from .buffers.bucket import BucketBuffer, BucketSession
from .buffers.elastic import ElasticBuffer
from .buffers.engram import EngramBuffer
from .buffers.ep import EPBuffer
from .buffers.legacy import Buffer
from .buffers.pp import PPBuffer
from .comm import destroy_all_managed_nccl_comm
from .hybrid_ep_buffer import HybridEPBuffer, HybridEpConfigInstance
from .utils import EventHandle, EventOverlap

__version__ = "2.1.0"  # Of the interface.
topk_idx_t = torch.int64

__all__ = [
    "BucketBuffer",
    "BucketSession",
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EngramBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "PPBuffer",
    "comm",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "topk_idx_t",
]
