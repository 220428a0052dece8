"""Engram tables, through `ElasticBuffer` and `EngramBuffer`."""

import os
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import _engram
from dropin import elastic, on_drop_in, refused, replayable, world
from formats import FP8
from reference import assert_bits

MIB = 1 << 20


def table(ranks, entries, hidden, dtype, seed=0):
    """The shards of all ranks, and for FP8 their scales."""
    random = torch.Generator().manual_seed(seed)
    rows = torch.randn(ranks * entries, hidden, generator=random).to(dtype)
    return rows, torch.rand(len(rows), 2, generator=random) if dtype == FP8 else None


def shard_of(rank, rows, scales):
    return rows.chunk(rank.size)[rank.index].to(rank.device), None if scales is None else scales.to(
        rank.device
    )


def indices_for(rank, rows, seed=0):
    random = torch.Generator().manual_seed(10 * seed + rank.index)
    return torch.randint(len(rows), (5, 3), generator=random).int()


def check_fetched(got, indices, rows, scales):
    assert_bits(got[0], rows.view(torch.uint8)[indices.long()].flatten(1).view(rows.dtype))
    if scales is None:
        assert got[1] is None
    else:
        assert_bits(got[1], scales[indices.long()].flatten(1))


@on_drop_in(3)
def test_each_rank_fetches_when_it_likes(rank):
    gpu_bytes, cpu_bytes = deep_ep.ElasticBuffer.get_engram_storage_size_hint(9000, 120, 8192)
    assert (gpu_bytes, cpu_bytes) == (2 * MIB, 4 * MIB)
    buffer = elastic(num_bytes=gpu_bytes + cpu_bytes, num_cpu_bytes=cpu_bytes)
    for entries, hidden, dtype in ((50, 64, torch.bfloat16), (300, 256, FP8), (7, 3, torch.bfloat16)):
        rows, scales = table(3, entries, hidden, dtype)
        shard, its_scales = shard_of(rank, rows.clone(), scales)
        with mock.patch.object(_engram, "_PIECE_BYTES", 100_000):
            buffer.engram_write(shard, its_scales)
        shard.view(torch.uint8).zero_()
        for turn in range(rank.index):
            indices = indices_for(rank, rows, turn)
            given = indices.to(rank.device, copy=True)
            wait = buffer.engram_fetch(given, use_tma_aligned_col_major_sf=turn == 1)
            given.zero_()
            check_fetched(got := wait(), indices, rows, scales)
            assert scales is None or got[1].stride() == ((1, 8) if turn == 1 else (6, 1))


@on_drop_in(2, across=False)
def test_a_rank_that_cannot_share_memory_keeps_its_own_tables(rank):
    buffer, (rows, _) = elastic(num_bytes=4 * MIB, num_cpu_bytes=2 * MIB), table(2, 50, 64, torch.bfloat16)
    with mock.patch.object(os, "open", side_effect=PermissionError):
        buffer.engram_write(*shard_of(rank, rows, None))
    assert buffer._memory.ranks == [rank.index]
    indices = torch.arange(100).int()[:, None]
    check_fetched(buffer.engram_fetch(indices.to(rank.device))(), indices, rows, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@on_drop_in(2, across=False)
def test_layers_are_fetched_in_a_graph_across_writes(rank, dtype):
    config = [40, 9], 64, 5, 3, dtype, 2 if dtype == FP8 else 0
    sizes = deep_ep.EngramBuffer.get_storage_size_hint(world(), *config)
    assert sizes == ((4 if dtype == FP8 else 2) * MIB, 2 * MIB)
    queues = deep_ep.EngramBuffer.get_theoretical_config(world(), 2, 5, 3)
    buffer = deep_ep.EngramBuffer(world(), *sizes, True, *queues, explicitly_destroy=True)
    buffer.set_config(*config)
    given, replay = torch.zeros(2, 5, 3, dtype=torch.int32, device=rank.device), None
    for seed in range(2):
        tables = [table(2, entries, 64, dtype, seed) for entries in config[0]]
        shards, scales = zip(*(shard_of(rank, rows, scales) for rows, scales in tables), strict=True)
        scales = [each.clone() for each in scales] if dtype == FP8 else None
        buffer.write(shards, scales)
        for each in scales or ():
            each.zero_()
        indices = torch.stack([indices_for(rank, rows, seed) for rows, _ in tables])
        given.copy_(indices)
        replay = replay or replayable(rank, lambda: [hook() for hook in buffer.fetch(given)])
        for got, layer, (rows, scales) in zip(replay(), indices, tables, strict=True):
            check_fetched(got if dtype == FP8 else (got, None), layer, rows, scales)
    assert buffer._memory.ranks == [0, 1]
    deep_ep.comm.barrier(buffer, with_cpu_sync=True)
    buffer.destroy()


@on_drop_in(2, across=False)
def test_bad_engram_arguments_are_named(rank):
    buffer = elastic(num_bytes=4 * MIB, num_cpu_bytes=2 * MIB)
    rows = torch.ones(4, 8, dtype=torch.bfloat16, device=rank.device)
    indices = torch.tensor([[-1, 7, 8]], dtype=torch.int32, device=rank.device)
    refused(
        {
            "call engram_write first": lambda: buffer.engram_fetch(indices),
            "storage has dtype torch.float32": lambda: buffer.engram_write(rows.float()),
            "pass sf with FP8": lambda: buffer.engram_write(rows.to(FP8)),
            r"sf has shape \[4, 8\]": lambda: buffer.engram_write(rows.to(FP8), rows.float()),
            "but num_cpu_bytes is 2097152": lambda: buffer.engram_write(rows.repeat(40000, 1)),
        }
    )
    with pytest.raises(RuntimeError, match="disagree on storage"):
        buffer.engram_write(rows[rank.index :])
    buffer.engram_write(rows)
    refused({"indices has dtype torch.int64": lambda: buffer.engram_fetch(indices.long())})
    padding, last, beyond = buffer.engram_fetch(indices)()[0].view(3, 8)
    assert (padding.tolist(), last.tolist(), bool(beyond.isnan().all())) == ([0] * 8, [1] * 8, True)
    assert buffer.engram_fetch(indices[:0])()[0].shape == (0, 24)

    layers = deep_ep.EngramBuffer(world(), MIB, num_rdma_storage_size=64)
    refused(
        {
            "call set_config first": lambda: layers.write([rows]),
            "the shards have 80 bytes": lambda: layers.set_config([5], 8, 1, 3),
        }
    )
    layers.set_config([4], 8, 1, 3)
    layers.write([rows])
    refused(
        {
            "storages has 2 tensors": lambda: layers.write([rows, rows]),
            "indices has 2 tokens, but num_max_tokens is 1": lambda: layers.fetch(indices.repeat(1, 2, 1)),
        }
    )
