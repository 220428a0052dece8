"""The tuning record of DeepEP 1. Only `num_sms` has a meaning on Ferry."""

from dataclasses import dataclass
from typing import Final

from . import _sizes
from ._arguments import at_least, public_call

NODE_RANKS: Final = 8  # DeepEP 1 changes the forms of some results above this many ranks.


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    @public_call
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            at_least(name, value, 0 if name == "num_sms" else 1)

    @public_call
    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        hidden = (at_least("hidden_bytes", hidden_bytes, 1) + 1) // 2
        return _sizes.hint(at_least("num_ranks", num_ranks, 1), hidden)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        size = self.get_nvl_buffer_size_hint(hidden_bytes, num_ranks)
        return size if num_ranks > NODE_RANKS else 0
