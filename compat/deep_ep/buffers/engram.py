"""DeepEP 2.5's `EngramBuffer`, which has a table for each layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferry_ep.backend import checks

from .._arguments import MaybeTensor, Rows, at_least, public_call
from .._domains import get_physical_domain_size
from .._engram import Fetched, TableBuffer
from .._sizes import MAX_BYTES, PAGE_BYTES, align

__all__ = ["EngramBuffer"]


class _Config(NamedTuple):
    entries: list[int]  # Of one rank, in each layer.
    hidden: int
    max_tokens: int
    entries_per_token: int
    dtype: torch.dtype
    packs: int

    @classmethod
    def of(
        cls, entries: Any, hidden: Any, tokens: Any, per_token: Any, dtype: torch.dtype, packs: Any
    ) -> "_Config":
        return cls(
            [at_least("a number in num_entries_per_layer", each, 1) for each in entries],
            at_least("hidden", hidden, 1),
            at_least("num_max_tokens", tokens, 1),
            at_least("num_entries_per_token", per_token, 1),
            dtype,
            at_least("num_sf_packs", packs, 0),
        )

    @property
    def shard_bytes(self) -> int:
        return sum(self.entries) * self.hidden * self.dtype.itemsize


def _hook(wait: Callable[[], Fetched]) -> Callable[[], Rows]:
    def hook() -> Rows:
        data, scales = wait()
        return data if scales is None else (data, scales)

    return hook


class EngramBuffer(TableBuffer):
    _config: _Config | None = None

    @public_call
    def __init__(
        self,
        group: Any,
        num_gpu_bytes: int,
        num_rdma_storage_bytes: int | None = None,
        use_cpu_rdma_storage: bool = True,
        num_allocated_qps: int = 1,
        qp_depth: int = 1,
        restrict_rd_atomic: bool = False,
        allow_hybrid_mode: bool = True,
        sl_idx: int | None = None,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
        *,
        num_rdma_storage_size: int | None = None,
    ) -> None:
        """Collective. The tables are always in host memory. The last argument is an alias of the third."""
        if num_rdma_storage_bytes is not None and num_rdma_storage_size is not None:
            raise TypeError("num_rdma_storage_bytes and num_rdma_storage_size were both passed; pass one")
        size = num_rdma_storage_size if num_rdma_storage_bytes is None else num_rdma_storage_bytes
        self.num_rdma_storage_bytes = at_least("num_rdma_storage_bytes", size, 0)
        self.num_gpu_bytes = at_least("num_gpu_bytes", num_gpu_bytes, 0)
        self.use_cpu_rdma_storage, self.num_allocated_qps = use_cpu_rdma_storage, num_allocated_qps
        window = min(self.num_rdma_storage_bytes, MAX_BYTES // 8)  # Only a write across machines uses it.
        super().__init__(group, window, num_gpu_timeout_secs, explicitly_destroy, allow_hybrid_mode)

    @staticmethod
    @public_call
    def get_storage_size_hint(
        group: Any,
        num_entries_per_layer: Sequence[int],
        hidden: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        dtype: torch.dtype = torch.bfloat16,
        num_sf_packs: int = 0,
    ) -> tuple[int, int]:
        """DeepEP's figures: the GPU's bytes for fetched rows and for scales, and a rank's for its shards."""
        config = _Config.of(
            num_entries_per_layer, hidden, num_max_tokens, num_entries_per_token, dtype, num_sf_packs
        )
        fetched = len(config.entries) * config.max_tokens * config.entries_per_token * hidden * dtype.itemsize
        scales = sum(config.entries) * config.packs * 4 * get_physical_domain_size(group)[0]
        return align(fetched, PAGE_BYTES) + align(scales, PAGE_BYTES), align(config.shard_bytes, PAGE_BYTES)

    @staticmethod
    def get_theoretical_config(
        group: Any,
        num_layers: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        num_max_read_requests_per_qp: int = 16,
    ) -> tuple[int, int, bool]:
        """The constructor's settings for queue pairs. A fetch uses none, so these are the smallest."""
        return 1, 1, False

    @public_call
    def set_config(
        self,
        num_entries_per_layer: Sequence[int],
        hidden: int,
        num_max_tokens: int,
        num_entries_per_token: int,
        dtype: torch.dtype = torch.bfloat16,
        num_sf_packs: int = 0,
    ) -> None:
        """Collective."""
        config = _Config.of(
            num_entries_per_layer, hidden, num_max_tokens, num_entries_per_token, dtype, num_sf_packs
        )
        if config.shard_bytes > self.num_rdma_storage_bytes:
            raise ValueError(
                f"the shards have {config.shard_bytes} bytes, but num_rdma_storage_bytes is "
                f"{self.num_rdma_storage_bytes}; construct the buffer with what get_storage_size_hint gives"
            )
        self._barrier(False, with_cpu_sync=True)
        self._config = config

    @public_call
    def write(self, storages: Sequence[torch.Tensor], sfs: Sequence[torch.Tensor] | None = None) -> None:
        """Collective. For each layer: this rank's shard, and for FP8 the scales of all shards."""
        config = self._configured()
        given: list[MaybeTensor] = [None] * len(storages) if sfs is None else [*sfs]
        for name, listed in (("storages", storages), ("sfs", given)):
            if len(listed) != len(config.entries):
                raise ValueError(
                    f"{name} has {len(listed)} tensors; pass one for each of {len(config.entries)} layers"
                )
        for shard, scales, entries in zip(storages, given, config.entries, strict=True):
            self._check_shard(("a tensor in storages", "sfs"), shard, scales, (entries, config.hidden))
            if (packs := 0 if scales is None else scales.shape[1]) != config.packs:
                raise ValueError(f"sfs has {packs} packs for an entry; pass num_sf_packs, {config.packs}")
        # Each copy reuses the memory of the last, which a graph may read.
        older = [table.scales for table in self._tables] + [None] * len(given)
        self._write([*storages], given)
        self._tables = tuple(
            table._replace(scales=_copy(table.scales, old))
            for table, old in zip(self._tables, older, strict=False)
        )

    @public_call
    def fetch(
        self, indices: torch.Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = True
    ) -> list[Callable[[], Rows]]:
        """Local. Each layer's function returns [tokens, entries of a token * hidden], and any scales."""
        tables, max_tokens = self._written_tables("write"), self._configured().max_tokens
        shape, meaning = (len(tables), None, None), "[layers, tokens, entries of a token]"
        checks.tensor("indices", indices, self._backend.device, shape, meaning, torch.int32)
        if indices.shape[1] > max_tokens:
            raise ValueError(
                f"indices has {indices.shape[1]} tokens, but num_max_tokens is {max_tokens}; raise that"
            )
        return [
            _hook(self._fetch(table, layer, use_tma_aligned_col_major_sf))
            for table, layer in zip(tables, indices, strict=True)
        ]

    def _configured(self) -> _Config:
        if self._config is None:
            raise ValueError("the buffer has no layers yet; call set_config first")
        return self._config


def _copy(scales: MaybeTensor, old: MaybeTensor) -> MaybeTensor:
    if scales is None:
        return None
    with torch.inference_mode(False), torch.no_grad():
        fits = old is not None and (old.shape, old.dtype) == (scales.shape, scales.dtype)
        return old.copy_(scales) if old is not None and fits else scales.clone()
