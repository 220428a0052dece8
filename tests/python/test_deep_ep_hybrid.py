"""Hybrid-EP's buffer."""

import contextlib
import os
from unittest import mock

import pytest
import torch

import deep_ep
import hybrid_ep_cpp
from deep_ep.hybrid_ep_buffer import indices_to_map
from dropin import Work, as_if_capturing, assert_ints, on_drop_in, replayable, world
from formats import FP8
from reference import assert_bits

PAD = 4


def inputs(rank, work):
    rows = work.arguments(rank)[0]
    hidden, scales = rows if isinstance(rows, tuple) else (rows, None)
    routing, probs = (each.to(rank.device) for each in work.as_map_and_probs(rank.index))
    return {"hidden": hidden, "scaling_factor": scales, "routing_map": routing, "probs": probs}


def check_rows(rank, work, rows, scales):
    work.check_rows(rank, rows if scales is None else (rows, scales))


def check_received(rank, work, handle, tokens):
    local = work.local_experts(rank.index)
    maps = torch.cat(
        [work.as_map_and_probs(each)[0][:, local.start : local.stop] for each in range(rank.size)]
    )
    want = maps[maps.any(1)]
    assert_ints(handle[3], [len(want)])
    assert len(handle[4]) >= rank.size * tokens
    assert_bits(handle[4][: len(want)], want)
    assert not handle[4][len(want) :].any()


def check_permuted(rank, work, rows, probs, scales):
    check_rows(rank, work, rows, scales)
    defined = work.origins[rank.index].defined
    assert_bits(probs.cpu()[defined], work.ids_and_weights(rank.index)[1][defined])


def kept_probs(rank, work):
    batch, want = work.batches[rank.index], torch.zeros_like(work.as_map_and_probs(rank.index)[1])
    for origins in work.origins:
        tokens, columns = (each[origins.source == rank.index] for each in (origins.token, origins.column))
        want[tokens, batch.ids[tokens, columns]] = batch.weights[tokens, columns]
    return want


@on_drop_in(3)
def test_plain_round_trips_follow_the_contract(rank):
    buffer = deep_ep.HybridEPBuffer(world(), 128, 8, 4, use_fp8=True, num_sms_dispatch_api=1000)
    node = [each for each in range(3) if each // rank.per_node == rank.index // rank.per_node]
    assert (buffer.local_rank, buffer.node_rank) == (node.index(rank.index), rank.index // rank.per_node)
    assert buffer.num_of_hybrid_ep_ranks_per_nvlink_domain == len(node)
    assert buffer.num_of_nodes == -(-3 // rank.per_node)
    columns = slice(node[0] * 4, node[-1] * 4 + 4)
    for tokens, dtype in (([8, 12, 5], torch.bfloat16), ([6, 0, 1], FP8)):
        work = Work(tokens, dtype=dtype, layout="rank")
        arguments = inputs(rank, work)
        rows, probs, scales, handle = buffer.dispatch(**arguments)
        check_rows(rank, work, rows, scales)
        want = work.gather(rank.index, [work.as_map_and_probs(each)[1] for each in range(3)])[:, columns]
        assert_bits(probs, want)
        assert (len(handle), handle[5], handle[6].hidden_dim) == (7, tokens[rank.index], 128)
        check_received(rank, work, handle, tokens[rank.index])

        again = buffer.dispatch(**(arguments | {"routing_map": None}), handle=handle)
        check_rows(rank, work, again[0], again[2])
        assert_bits(again[1], want)

        # Each rank adds 1 to all the columns of its node.
        out, sums = buffer.combine(work.combine_arguments(rank)[0], torch.ones_like(probs), handle)
        assert_bits(out, work.sums(rank, "rank"))
        holders = work.as_map_and_probs(rank.index)[0].view(-1, 3, 4).any(2).float()
        nodes = torch.arange(3) // rank.per_node
        assert_bits(sums, (holders @ (nodes[:, None] == nodes).float()).repeat_interleave(4, 1))


@on_drop_in(3)
def test_permuted_round_trips_follow_the_contract(rank):
    buffer = deep_ep.HybridEPBuffer(world(), 128, 8, 4)
    for tokens, dtype in (([8, 12, 5], torch.bfloat16), ([6, 0, 1], FP8), ([0, 0, 0], torch.bfloat16)):
        work = Work(tokens, dtype=dtype, align=PAD)
        arguments = inputs(rank, work) | {"use_fp8": dtype == FP8, "pad_multiple": PAD}
        *outputs, counts, handle = buffer.dispatch_with_permute(**arguments)
        assert counts.device.type == "cpu"
        assert not rank.on_gpu or counts.is_pinned()
        assert_ints(counts, work.counts(rank.index, PAD), torch.int64)
        check_permuted(rank, work, *outputs)
        assert (len(handle), handle[8]) == (11, tokens[rank.index])
        assert_ints(handle[7], work.counts(rank.index))
        check_received(rank, work, handle, tokens[rank.index])

        arguments["routing_map"] = None
        *again, nothing, _ = buffer.dispatch_with_permute(
            **arguments, handle=handle, num_permuted_tokens=counts.sum()
        )
        check_permuted(rank, work, *again)
        assert nothing is None
        y = work.combine_arguments(rank)[0]
        out, probs = buffer.combine_with_unpermute(hidden=y, probs=outputs[1], handle=handle)
        assert_bits(out, work.sums(rank, "expert"))
        assert_bits(probs, kept_probs(rank, work))


@pytest.mark.parametrize("rows", [16, 96])
@on_drop_in(2)
def test_non_blocking_calls_drop_rows_and_replay(rank, rows):
    buffer = deep_ep.HybridEPBuffer(world(), 128, 8, 6)
    works = [Work([8, 11], seed=seed, align=PAD, capacity=rows) for seed in range(3)]
    arguments, y = inputs(rank, works[0]), works[0].combine_arguments(rank)[0]
    fixed = {"pad_multiple": PAD, "num_permuted_tokens": rows, "num_of_tokens_per_rank": 11}

    def queue():
        got = buffer.dispatch_with_permute(**arguments, **fixed, non_blocking=True)
        return got, buffer.combine_with_unpermute(hidden=y, probs=got[1], handle=got[4], pad_multiple=PAD)

    replay = replayable(rank, queue)
    for work in works[1:]:
        y.copy_(work.combine_arguments(rank)[0])
        for name in ("hidden", "routing_map", "probs"):
            arguments[name].copy_(inputs(rank, work)[name])
        (*outputs, counts, handle), (out, probs) = replay()
        check_permuted(rank, work, *outputs)
        assert counts.device == handle[-1].device == rank.device
        assert_ints(counts, work.counts(rank.index, PAD), torch.int64)
        assert_ints(handle[-1], [rows == 16])
        check_received(rank, work, handle, 11)
        assert_bits(out, work.sums(rank, "expert"))
        assert_bits(probs, kept_probs(rank, work))

    # A blocking call has no overflow flag.
    tokens, _, _, host_counts, handle = buffer.dispatch_with_permute(**arguments, **fixed)
    assert_bits(host_counts, counts.cpu())

    def finish():
        buffer.combine_with_unpermute(hidden=tokens, handle=handle, pad_multiple=PAD)
        buffer.runtime.synchronize()

    with pytest.raises(RuntimeError, match="capacity") if rows == 16 else contextlib.nullcontext():
        finish()


@on_drop_in(3)
def test_the_handle_has_the_tokens_whose_rows_were_dropped(rank):
    buffer = deep_ep.HybridEPBuffer(world(), 8, 8, 4)
    for tokens, rows in ((9, 0), (40, 48), (600, 100)):  # The last is a large batch.
        work = Work([tokens] * 3, hidden=8, align=PAD, capacity=rows)
        *outputs, _, handle = buffer.dispatch_with_permute(
            **inputs(rank, work), pad_multiple=PAD, num_permuted_tokens=rows, non_blocking=True
        )
        assert_ints(handle[-1], [1])
        check_permuted(rank, work, *outputs)
        check_received(rank, work, handle, tokens)


@on_drop_in(2, across=False)
def test_ids_of_any_integer_type_route_like_their_map(rank):
    assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")  # Only then does Megatron pass ids.
    buffer, work = deep_ep.HybridEPBuffer(world(), 128, 8, 6), Work([8, 3])
    x, ids, weights = work.arguments(rank)
    options = {"hidden": x, "num_of_experts": 12, "num_of_tokens_per_rank": 8}
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32):
        *outputs, _, handle = buffer.dispatch_with_permute(
            topk_idx=ids.to(dtype), topk_weights=weights, **options
        )
        check_permuted(rank, work, *outputs)
        check_received(rank, work, handle, 8)
        assert (handle[4].shape, handle[8], handle[9].topk) == ((16, 6), 8, 5)
    probs = inputs(rank, work)["probs"]
    got = buffer.dispatch_with_permute(topk_idx=ids.short(), topk_weights=-weights, probs=probs, **options)
    check_permuted(rank, work, *got[:3])


@on_drop_in(2)
def test_a_plain_dispatch_of_fixed_rows_replays(rank):
    buffer, rows = deep_ep.HybridEPBuffer(world(), 128, 8, 6), 19 + rank.index
    works = [Work([8, 11], seed=seed, layout="rank") for seed in range(3)]
    arguments = inputs(rank, works[0])

    def queue():
        got = buffer.dispatch(**arguments, num_dispatched_tokens=rows)
        return got, buffer.combine(got[0], handle=got[3])[0]

    replay = replayable(rank, queue)
    for work in works[1:]:
        for name in ("hidden", "routing_map", "probs"):
            arguments[name].copy_(inputs(rank, work)[name])
        (hidden, probs, _, handle), out = replay()
        assert len(hidden) == len(probs) == rows
        work.check_rows(rank, hidden[: sum(work.tokens_from(rank.index))])
        check_received(rank, work, handle, len(out))
        holders = arguments["routing_map"].view(-1, 2, 6).any(2).sum(1, keepdim=True)
        assert torch.equal(out, arguments["hidden"] * holders)
    assert buffer.runtime.stats()["host_waits"] == 0


@pytest.mark.parametrize("first", [None, 96], ids=["exact", "spare"])
@on_drop_in(2)
def test_a_handle_serves_any_number_of_rows_that_holds_its_tokens(rank, first):
    buffer, work = deep_ep.HybridEPBuffer(world(), 128, 8, 6), Work([8, 11], dtype=FP8, align=PAD)
    arguments, used = inputs(rank, work) | {"pad_multiple": PAD}, sum(work.counts(rank.index, PAD))
    assert used + 8 < 96
    fixed = {"num_permuted_tokens": first, "non_blocking": first is not None}
    handle = buffer.dispatch_with_permute(**arguments, **fixed, use_fp8=True)[4]
    y = work.combine_arguments(rank)[0]
    for rows in (used, used + 8, torch.tensor(128, device=rank.device)):
        outputs = buffer.dispatch_with_permute(**arguments, handle=handle, num_permuted_tokens=rows)[:3]
        assert [len(each) for each in outputs] == [rows] * 3
        check_permuted(rank, work, *(each[:used] for each in outputs))
        longer = torch.cat([y, y.new_full((int(rows) - used, 128), torch.nan)])
        out, probs = buffer.combine_with_unpermute(hidden=longer, probs=outputs[1], handle=handle)
        assert_bits(out, work.sums(rank, "expert"))
        assert_bits(probs, kept_probs(rank, work))
    with pytest.raises(AssertionError, match=f"hidden has {used - 1} rows, but .* filled {used} rows"):
        buffer.combine_with_unpermute(hidden=y[:-1], handle=handle)


@pytest.mark.parametrize("permute", [False, True], ids=["plain", "permuted"])
@on_drop_in(3)
def test_a_rank_without_rows_need_not_pass_probs(rank, permute):
    buffer = deep_ep.HybridEPBuffer(world(), 128, 8, 2)
    x = torch.ones(4, 128, dtype=torch.bfloat16, device=rank.device)
    ids = torch.tensor([[0, 1]] * 4, device=rank.device)
    routing, probs = indices_to_map(ids, torch.rand(4, 2, device=rank.device), 4, 6)
    there = buffer.dispatch_with_permute if permute else buffer.dispatch
    back = buffer.combine_with_unpermute if permute else buffer.combine
    rows, received, *_, handle = there(hidden=x, routing_map=routing, probs=probs)
    assert (len(rows) > 0) == (rank.index == 0)
    stats = buffer.runtime.stats
    for _ in range(2):
        before = stats()["combines"]
        out, nothing = back(hidden=rows, handle=handle)
        assert nothing is None
        assert stats()["combines"] == before + 1
        assert_bits(out, x.cpu() * (1 + permute))
        out, sums = back(hidden=rows, probs=None if rank.index == 1 else received, handle=handle)
        assert_bits(out, x.cpu() * (1 + permute))
        assert_bits(sums, probs.cpu())


@on_drop_in(2, across=False)
def test_a_rank_without_rows_need_not_pass_probs_in_a_graph(rank):
    buffer = deep_ep.HybridEPBuffer(world(), 128, 8, 2)
    x = torch.ones(4, 128, dtype=torch.bfloat16, device=rank.device)
    ids = torch.tensor([[0, 1]] * 4, device=rank.device)
    routing, probs = indices_to_map(ids, torch.rand(4, 2, device=rank.device), 4, 4)
    rows, received, *_, handle = buffer.dispatch_with_permute(hidden=x, routing_map=routing, probs=probs)

    def queue():
        given = None, received if len(rows) else None
        return [buffer.combine_with_unpermute(hidden=rows, probs=each, handle=handle) for each in given]

    with as_if_capturing(rank):
        (_, nothing), (out, sums) = replayable(rank, queue)()
    assert nothing is None
    assert_bits(out, x.cpu() * 2)
    assert_bits(sums, probs.cpu())


@on_drop_in(2)
def test_too_few_dispatched_rows_are_an_error(rank):
    buffer, work = deep_ep.HybridEPBuffer(world(), 128, 8, 6), Work([8, 11], layout="rank")

    def round_trip():
        rows, _, _, handle = buffer.dispatch(**inputs(rank, work), num_dispatched_tokens=3)
        buffer.combine(rows, handle=handle)
        buffer.runtime.synchronize()

    with pytest.raises(RuntimeError, match="capacity"):
        round_trip()


@on_drop_in(2)
def test_any_token_counts_work_and_the_shape_grows(rank):
    buffer = deep_ep.HybridEPBuffer(world(), 8, 8, 1)
    config = buffer.configurer.buffer_config
    assert (config.hidden_dim, config.max_num_of_tokens_per_rank, config.num_of_experts_per_rank) == (
        8,
        512,
        1,
    )
    trips, first_window = [], buffer.runtime.window_bytes
    for tokens, experts, hidden in (
        ([1, 1], 2, 8),
        ([8, 600], 6, 24),
        ([4095, 4095], 6, 8),
        ([5, 6], 8, 300_000),
    ):
        work = Work(tokens, experts, hidden, topk=2)
        x, ids, weights = work.arguments(rank)
        rows, probs, _, _, handle = buffer.dispatch_with_permute(
            hidden=x, topk_idx=ids, topk_weights=weights, num_of_experts=experts
        )
        check_permuted(rank, work, rows, probs, None)
        trips.append((rows, handle, x * (ids >= 0).sum(1, keepdim=True)))
    assert buffer.runtime.window_bytes > first_window
    assert (config.hidden_dim, config.max_num_of_tokens_per_rank) == (300_000, 4096)
    for rows, handle, want in trips:
        assert torch.equal(buffer.combine_with_unpermute(hidden=rows, handle=handle)[0], want)


@on_drop_in(2, across=False)
def test_queued_calls_outlive_their_handle(rank):
    buffer, work = deep_ep.HybridEPBuffer(world(), 128, 8, 6), Work([8, 8], align=PAD)
    arguments = inputs(rank, work)
    *_, counts, handle = buffer.dispatch_with_permute(**arguments, pad_multiple=PAD)
    rank.delay(0.02)
    *outputs, _, _ = buffer.dispatch_with_permute(
        **arguments, handle=handle, num_permuted_tokens=counts.sum()
    )
    del handle, counts
    junk = [torch.full((size,), -1, pin_memory=rank.on_gpu) for size in (1, 6, 64)]
    junk += [each.to(rank.device, non_blocking=True) for each in junk]
    check_permuted(rank, work, *outputs)


@on_drop_in(2, across=False)
def test_settings_and_bad_arguments(rank):
    nodes = {"NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": "1", "FERRY_TRANSPORT": "libfabric:shm"}
    with mock.patch.dict(os.environ, nodes):
        assert deep_ep.HybridEPBuffer(world(), 128, 8, 6).num_of_nodes == 2
    with (
        mock.patch.dict(os.environ, FERRY_RANKS_PER_NODE="two"),
        pytest.raises(RuntimeError, match='is "two"'),
    ):
        deep_ep.HybridEPBuffer(world(), 128, 8, 6)

    buffer, work = deep_ep.HybridEPBuffer(world(), 128, 8, 6), Work([8, 8], dtype=FP8, capacity=64)
    arguments = inputs(rank, work)
    with pytest.warns(DeprecationWarning, match="use_host_meta"):
        rows, _, scales, counts, handle = buffer.dispatch_with_permute(
            **arguments, use_host_meta=False, num_permuted_tokens=64
        )
    assert scales is None
    assert counts.device == rank.device
    for message, options in {
        "routing_map is None": {"routing_map": None},
        "num_of_experts is None": {"routing_map": None, "topk_idx": work.arguments(rank)[1]},
        "probs has shape": {"probs": arguments["probs"][:, :3]},
        "num_of_experts_per_rank is 5": {"num_of_experts_per_rank": 5},
        "num_permuted_tokens is None": {"non_blocking": True},
        "num_permuted_tokens is 6;": {"non_blocking": True, "num_permuted_tokens": 6, "pad_multiple": 4},
        "num_permuted_tokens is 3, but": {"handle": handle, "num_permuted_tokens": 3},
        "num_of_tokens_per_rank is 7, but hidden has 8": {"num_of_tokens_per_rank": 7},
        "topk_idx has dtype torch.float32": {"routing_map": None, "topk_idx": arguments["probs"]},
    }.items():
        with pytest.raises(AssertionError, match=message):
            buffer.dispatch_with_permute(**(arguments | options))
    with pytest.raises(AssertionError, match=r"hidden has dtype torch\.float8_e4m3fn"):
        buffer.combine_with_unpermute(hidden=rows, handle=handle)
    with pytest.raises(AssertionError, match=r"handle is from HybridEPBuffer\.dispatch_with_permute"):
        buffer.combine(rows, handle=handle)


def test_indices_to_map():
    ids, weights = torch.tensor([[2, 0], [-1, 1]]), torch.tensor([[0.5, 0.25], [9, 2]])
    routing, probs = indices_to_map(ids, weights.requires_grad_(), 2, 3)
    assert routing.tolist() == [[True, False, True], [False, True, False]]
    assert probs.tolist() == [[0.25, 0, 0.5], [0, 2, 0]]
    assert torch.autograd.grad(probs.sum(), weights)[0].tolist() == [[1, 1], [0, 1]]
    assert indices_to_map(ids.int(), None, 2, 3)[1] is None
    assert indices_to_map(torch.tensor([[3, -7, 1, 900]]), None, 1, 3)[0].tolist() == [[False, True, False]]
