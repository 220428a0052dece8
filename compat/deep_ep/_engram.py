"""Engram: tables of which each rank writes a shard, and from which any rank fetches rows.

A fetch involves no other rank, so no collective can serve it. Instead each machine keeps the whole tables
once, in host memory, and a fetch is a gather by the GPU.
"""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch

from ferry_ep.backend import checks

from . import _collectives
from ._arguments import MaybeTensor, at_least, public_call
from ._bytes import bytes_of
from ._shared_memory import SharedMemory, share_memory
from ._sizes import PAGE_BYTES, RDMA_BYTES, TMA_BYTES, align
from .buffers.base import BufferBase

Fetched = tuple[torch.Tensor, MaybeTensor]
_PIECE_BYTES: Final = 256 << 20  # The most that a write gathers on the device at once.
_NAN_BYTE: Final = 0xFF  # In BF16 and in FP8.


class Table(NamedTuple):
    """A row of zeros for negative indices comes first, and a row of NaN for those too large comes last."""

    rows: torch.Tensor  # As integers, on the device.
    dtype: torch.dtype
    scales: MaybeTensor


class TableBuffer(BufferBase):
    """What `ElasticBuffer` and `EngramBuffer` share."""

    _memory: SharedMemory | None = None
    _tables: tuple[Table, ...] = ()

    def _check_shard(self, names: tuple[str, str], shard: Any, scales: Any, shape: checks.Shape) -> None:
        backend, dtypes = self._backend, (torch.bfloat16, torch.float8_e4m3fn)
        checks.tensor(names[0], shard, backend.device, shape, "[entries, hidden]", *dtypes)
        if shard.numel() == 0:
            raise ValueError(f"{names[0]} has shape {list(shard.shape)}; pass at least one entry")
        if (scales is None) != (shard.dtype is torch.bfloat16):
            raise ValueError(
                f"{names[0]} has dtype {shard.dtype}; pass {names[1]} with FP8, and only with it"
            )
        if scales is not None:
            entries = backend.ranks * len(shard), None
            meaning, dtypes = "[the entries of all ranks, packs]", (torch.float32, torch.int32)
            checks.tensor(names[1], scales, backend.device, entries, meaning, *dtypes)

    def _write(self, shards: list[torch.Tensor], scales: list[MaybeTensor]) -> None:
        """Collective. Tables of unchanged sizes keep their addresses, so that graphs stay valid."""
        backend = self._backend
        self._require_equal(storage=[(list(each.shape), each.dtype) for each in shards])
        self._barrier(False, with_cpu_sync=True)  # No rank is fetching after this.
        sizes = [(backend.ranks * len(each) + 2) * each[0].nbytes for each in shards]
        self._tables, total = (), sum(align(size, RDMA_BYTES) for size in sizes)
        if self._memory is None or len(self._memory.on_host) < total:
            self._memory = None
            with torch.inference_mode(False):  # A later write may be outside that mode.
                self._memory = share_memory(self.group, backend, total)
        tables, start = [], 0
        for shard, its_scales, size in zip(shards, scales, sizes, strict=True):
            row_bytes = shard[0].nbytes
            self._fill(
                self._memory.on_host[start : start + size].view(-1, row_bytes), shard, self._memory.ranks
            )
            rows = self._memory.on_device[start : start + size].view(-1, row_bytes)
            tables.append(
                Table(rows.view(torch.int64) if row_bytes % 8 == 0 else rows, shard.dtype, its_scales)
            )
            start += align(size, RDMA_BYTES)
        self._barrier(False, with_cpu_sync=True)
        self._tables = tuple(tables)

    def _fill(self, rows: torch.Tensor, shard: torch.Tensor, sharers: list[int]) -> None:
        """The ranks that share the memory each write some of the shards."""
        backend, data = self._backend, bytes_of(shard)
        rows[0], rows[-1] = 0, _NAN_BYTE
        by_rank = rows[1:-1].view(backend.ranks, -1)
        if len(sharers) == backend.ranks:
            by_rank[backend.rank].copy_(data)
            return
        step = _PIECE_BYTES // backend.ranks
        for start in range(0, len(data), step):
            gathered = _collectives.all_gather(backend, data[start : start + step])
            for rank in range(sharers.index(backend.rank), backend.ranks, len(sharers)):
                by_rank[rank, start : start + step].copy_(gathered[rank])

    def _written_tables(self, writer: str) -> tuple[Table, ...]:
        _ = self._backend  # It raises if the buffer was destroyed.
        if not self._tables:
            raise ValueError(f"the buffer has no table yet; call {writer} first")
        return self._tables

    def _fetch(self, table: Table, indices: torch.Tensor, column_major: bool) -> Callable[[], Fetched]:
        """`indices` is read on the current stream, and the rows on the buffer's."""
        (tokens, per_token), entries, scales = indices.shape, len(table.rows) - 2, None
        positions = indices.flatten().long().clamp_(-1, entries).add_(1)
        if table.scales is not None:
            packs = per_token * table.scales.shape[1]
            scales = table.scales.index_select(0, (positions - 1).clamp_(0, entries - 1)).view(tokens, packs)
            if column_major:
                scales = scales.new_empty((packs, align(tokens, 4))).T[:tokens].copy_(scales)
        with self._scope(asynchronous=True) as scope:
            rows = bytes_of(table.rows.index_select(0, positions)).view(table.dtype)
            data = rows.view(tokens, per_token * table.rows[0].nbytes // table.dtype.itemsize)
            scope.keep((positions,), (data,))

        def wait() -> Fetched:
            scope.event.current_stream_wait()
            return data, scales

        return wait

    def _release(self) -> None:
        self._memory, self._tables = None, ()
        super()._release()


class EngramCalls(TableBuffer):
    _num_cpu_bytes: int

    @staticmethod
    @public_call
    def get_engram_storage_size_hint(
        num_entries: int, hidden: int, num_max_tokens_per_rank: int, dtype: torch.dtype = torch.bfloat16
    ) -> tuple[int, int]:
        """DeepEP's figures: the GPU's bytes for the fetched rows, and the host's for one shard."""
        row_bytes = align(at_least("hidden", hidden, 1) * dtype.itemsize, TMA_BYTES)
        fetched = at_least("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
        stored = at_least("num_entries", num_entries, 0)
        return align(fetched * row_bytes, PAGE_BYTES), align(stored * row_bytes, PAGE_BYTES)

    @public_call
    def engram_write(self, storage: torch.Tensor, sf: MaybeTensor = None) -> None:
        """Collective. `storage` is this rank's shard. `sf` has all shards' scales, and is not copied."""
        self._check_shard(("storage", "sf"), storage, sf, (None, None))
        if storage.nbytes > self._num_cpu_bytes:
            raise ValueError(
                f"storage has {storage.nbytes} bytes, but num_cpu_bytes is {self._num_cpu_bytes}; construct "
                "the buffer with what get_engram_storage_size_hint gives"
            )
        self._write([storage], [sf])

    @public_call
    def engram_fetch(
        self, indices: torch.Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], Fetched]:
        """Local. The function returns [tokens, entries of a token * hidden], and the scales or None."""
        table, device = self._written_tables("engram_write")[0], self._backend.device
        checks.tensor("indices", indices, device, (None, None), "[tokens, entries of a token]", torch.int32)
        return self._fetch(table, indices, use_tma_aligned_col_major_sf)
