"""DeepEP 1's Buffer in normal mode."""

import dataclasses
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import _normal, _terms
from dropin import Work, assert_ints, layout_of, on_drop_in, replayable, treacherous, world
from formats import FP8
from reference import assert_bits


def dispatch(rank, buffer, work, **options):
    x, ids, weights = work.arguments(rank)
    layout, _ = layout_of(buffer, ids, work.experts)
    return buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **layout, **options)


def check_dispatch(rank, work, got):
    work.check_rows(rank, got[0])
    defined = work.origins[rank.index].defined
    ids, weights = work.ids_and_weights(rank.index)
    assert_bits(got[1], ids)
    assert_bits(got[2].cpu()[defined], weights[defined])


def check_combine(rank, buffer, work, handle, biases=0):
    tokens, topk = work.batches[rank.index].ids.shape
    parts = [treacherous((tokens, work.hidden), 77 + each).to(rank.device) for each in range(biases)]
    # Whole numbers, whose sum has no order.
    payloads = [
        work.outputs(each)[1][:, None].mul(torch.arange(9, 9 + topk)).round() for each in range(rank.size)
    ]
    y, payload = work.combine_arguments(rank)[0], payloads[rank.index].to(rank.device)
    out, sums, event = buffer.combine(y, handle, payload, [None, *parts[:1], tuple(parts)][min(biases, 2)])
    assert event.event is None
    assert_bits(out, work.sums(rank, "rank", biases=parts))
    want = torch.zeros(tokens, topk)
    for origins, theirs in zip(work.origins, payloads, strict=True):
        want[origins.token[origins.source == rank.index]] += theirs[origins.source == rank.index]
    assert torch.equal(sums.cpu(), want)


@on_drop_in(3)
def test_round_trips_follow_the_contract(rank):
    buffer = deep_ep.Buffer(world(), 1 << 20)
    cases = [([9, 0, 14], torch.bfloat16, 12), ([0, 0, 0], torch.bfloat16, 12), ([5, 7, 1], FP8, 9)]
    for biases, (tokens, dtype, experts) in zip((2, 0, 1), cases, strict=True):
        work = Work(tokens, experts, dtype=dtype, layout="rank")
        got = dispatch(rank, buffer, work, expert_alignment=4, config=deep_ep.Config(1000))
        check_dispatch(rank, work, got)
        counts, handle, event = got[3:]
        assert counts == work.counts(rank.index, 4)
        assert isinstance(event, deep_ep.EventOverlap)
        assert event.event is None
        assert len(handle) == 6
        prefix, _, _, sources, in_rank, _ = handle
        assert (prefix.shape, in_rank.shape) == ((3, 3), (tokens[rank.index], 3))
        assert_bits(prefix[:, rank.index], torch.tensor(work.tokens_from(rank.index)).cumsum(0).int())
        assert_bits(sources, work.origins[rank.index].token.int())
        check_combine(rank, buffer, work, handle, biases)


@on_drop_in(2, across=False)
def test_layout_counts_tokens_once_for_each_rank(rank):
    buffer = deep_ep.Buffer(world())
    ids = torch.tensor([[0, 1, -1], [3, 0, 2], [-1, -1, -1], [2, -1, -1]], device=rank.device)
    for dtype in (torch.int64, torch.int32):
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(ids.to(dtype), 4)
        assert_ints(per_rank, [2, 2])
        assert_ints(per_expert, [2, 1, 2, 1])
        assert_ints(in_rank, [[1, 0], [1, 1], [0, 0], [0, 1]], torch.bool)
        assert in_rank.is_contiguous()
        assert per_node is event.event is None


@on_drop_in(2)
def test_routing_comes_from_the_map(rank):
    buffer = deep_ep.Buffer(world())
    x = torch.arange(3, device=rank.device).add(10 * rank.index)[:, None].repeat(1, 8).bfloat16()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            ids = torch.tensor([[0, 2], [1, -1], [3, 0]], device=rank.device)
            layout, _ = layout_of(buffer, ids, 4)
            rows, no_ids, no_weights, counts, _, _ = buffer.dispatch(x, **layout)
            assert rows[:, 0].tolist() == [[0, 1, 2, 10, 11, 12], [0, 2, 10, 12]][rank.index]
            assert counts == [[4, 2], [2, 2]][rank.index]
            assert no_ids is no_weights is None

            layout["is_token_in_rank"][:, 1].logical_not_()
            rows, local, *_ = buffer.dispatch(x, topk_idx=ids, topk_weights=ids.float(), **layout)
            assert rows[:, 0].tolist() == [[0, 1, 2, 10, 11, 12], [1, 11]][rank.index]
            assert local.tolist() == [[[0, -1], [1, -1], [-1, 0]], [[-1, -1]]][rank.index] * 2


@pytest.mark.parametrize("worst", [0, 32], ids=["host_wait", "worst_case"])
@on_drop_in(2)
def test_ranks_may_differ_in_the_type_of_their_ids(rank, worst):
    buffer = deep_ep.Buffer(world())
    work = Work([9, 7], layout="rank", **({"capacity": worst} if worst else {}))
    x, ids, weights = work.arguments(rank)
    ids = ids.int() if rank.index == 1 else ids
    for convert in (torch.Tensor.long, torch.Tensor.clone):
        layout, before = layout_of(buffer, convert(ids), 12)[0], buffer.runtime.stats()
        layout["is_token_in_rank"] = layout["is_token_in_rank"].clone()
        rows, local, *rest = buffer.dispatch(
            x, topk_idx=convert(ids), topk_weights=weights, num_worst_tokens=worst, **layout
        )
        assert worst or buffer.runtime.stats()["dispatches"] == before["dispatches"] + 1
        assert local.dtype == convert(ids).dtype
        check_dispatch(rank, work, (rows, local.long(), *rest))
        check_combine(rank, buffer, work, rest[2])


@on_drop_in(3)
def test_only_some_ranks_may_pass_worst_case_rows(rank):
    buffer = deep_ep.Buffer(world())
    for with_worst, dtype, tokens in (([1], torch.bfloat16, [9, 7, 0]), ([0, 2], FP8, [5, 600, 3])):
        work = Work(tokens, dtype=dtype, layout="rank")
        worst = 700 if rank.index in with_worst else 0
        rows, ids, weights, counts, handle, _ = dispatch(rank, buffer, work, num_worst_tokens=worst)
        filled = sum(work.tokens_from(rank.index))
        assert len(ids) == (worst or filled)
        assert counts == ([] if worst else work.counts(rank.index))
        assert (ids[filled:] == -1).all()
        rows = tuple(each[:filled] for each in rows) if dtype == FP8 else rows[:filled]
        check_dispatch(rank, work, (rows, ids[:filled], weights[:filled]))
        y = work.combine_arguments(rank)[0]
        y = torch.cat([y, y.new_full((len(ids) - filled, work.hidden), torch.nan)])
        out, sums, _ = buffer.combine(y, handle, weights)
        assert_bits(out, work.sums(rank, "rank"))
        batch = work.batches[rank.index]
        assert torch.equal(sums.cpu(), batch.weights.where(batch.ids >= 0, 0))


@on_drop_in(3)
def test_one_rank_may_change_its_ids_after_the_layout(rank):
    buffer = deep_ep.Buffer(world())
    x = torch.full((1, 8), rank.index, dtype=torch.bfloat16, device=rank.device)
    with torch.inference_mode():
        ids = torch.tensor([[0, 2]], device=rank.device)
        layout, _ = layout_of(buffer, ids, 6)
        if rank.index == 2:
            ids[:, 1].fill_(4)
        rows, local, weights, counts, handle, _ = buffer.dispatch(
            x, topk_idx=ids, topk_weights=torch.ones_like(ids).float(), **layout
        )
        out, sums, _ = buffer.combine(rows, handle, weights)
    assert rows[:, 0].tolist() == [[0, 1, 2], [0, 1, 2], []][rank.index]
    assert local.tolist() == [[[0, -1]] * 3, [[-1, 0], [-1, 0], [-1, -1]], []][rank.index]
    assert counts == [[3, 0], [3, 0], [0, 0]][rank.index]
    assert torch.equal(out, 2 * x)
    assert sums.tolist() == [[1, rank.index != 2]]


@on_drop_in(2)
def test_too_few_worst_case_rows_are_an_error(rank):
    buffer, work = deep_ep.Buffer(world()), Work([9, 7], layout="rank")

    def round_trip():
        rows, *_, handle, _ = dispatch(rank, buffer, work, num_worst_tokens=3)
        buffer.combine(rows, handle)
        buffer.runtime.synchronize()

    with pytest.raises(RuntimeError, match="capacity"):
        round_trip()


@on_drop_in(2)
def test_internode_calls_are_the_plain_ones(rank):
    buffer, work = deep_ep.Buffer(world()), Work([9, 7], layout="rank")
    x, ids, weights = work.arguments(rank)
    layout = layout_of(buffer, ids, 12)[0]
    got = buffer.internode_dispatch(x, topk_idx=ids, topk_weights=weights, expert_alignment=4, **layout)
    check_dispatch(rank, work, got)
    assert got[3] == work.counts(rank.index, 4)
    out = buffer.internode_combine(work.combine_arguments(rank)[0], got[4])[0]
    assert_bits(out, work.sums(rank, "rank"))


@on_drop_in(4, across=False)
def test_a_large_node_is_rounded_as_several_of_deep_eps(rank):
    """Here DeepEP's nodes have two ranks in place of eight."""
    in_pairs = dataclasses.replace(rank, provider="tcp")
    with mock.patch.object(_normal, "NODE_RANKS", 2):
        buffer = deep_ep.Buffer(world())
        for tokens in ([9, 0, 14, 60], [0, 0, 3, 0]):
            work = Work(tokens, hidden=16, layout="rank")
            handle = dispatch(rank, buffer, work)[4]
            check_combine(in_pairs, buffer, work, handle, 2)
            check_combine(in_pairs, buffer, work, tuple(each.clone() for each in handle))

        work = Work([5, 6, 7, 8], layout="rank")
        got = dispatch(rank, buffer, work, num_worst_tokens=26)
        y = work.combine_arguments(rank)[0]
        y = torch.cat([y, y.new_zeros(len(got[0]) - len(y), 128)])
        want = work.sums(in_pairs, "rank")
        assert not torch.equal(want, work.sums(rank, "rank"))
        assert_bits(buffer.combine(y, got[4])[0], want)


def test_only_the_nodes_that_deep_ep_cuts_are_rounded_in_eights():
    def is_cut(*sizes):
        return _terms.deep_ep_cuts_nodes(tuple(node for node, n in enumerate(sizes) for _ in range(n)), 8)

    assert [is_cut(16), is_cut(72, 72), is_cut(8, 16)] == [True] * 3
    assert [is_cut(8), is_cut(8, 8), is_cut(4, 4), is_cut(12), is_cut(12, 12), is_cut(168)] == [False] * 6


@on_drop_in(2)
def test_handles_outlive_growth_and_repeat_in_any_type(rank):
    buffer = deep_ep.Buffer(world())
    first = Work([6, 300], layout="rank", hidden=2880)
    handle, first_window = dispatch(rank, buffer, first)[4], buffer.runtime.window_bytes
    wide = Work([2, 3], layout="rank", hidden=200_000)
    check_dispatch(rank, wide, dispatch(rank, buffer, wide))
    assert buffer.runtime.window_bytes > first_window

    again = Work([6, 300], layout="rank", hidden=2880, dtype=FP8)
    data, scales = again.arguments(rank)[0]
    rows, *nothing, _ = buffer.dispatch((data, scales.T.contiguous().T), handle=handle)
    again.check_rows(rank, rows)
    assert rows[1].is_contiguous()
    assert nothing == [None] * 4
    check_combine(rank, buffer, first, handle)


@on_drop_in(3)
def test_worst_case_rows_replay_in_a_graph(rank):
    buffer = deep_ep.Buffer(world(), 1 << 20)
    works = [Work([8, 3, 5], seed=seed, layout="rank", capacity=20) for seed in range(3)]
    x, ids, weights = works[0].arguments(rank)
    y = works[0].combine_arguments(rank)[0]

    def queue():
        layout, event = layout_of(buffer, ids, 12, async_finish=True)
        event.current_stream_wait()
        got = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, num_worst_tokens=20, **layout)
        out, _, event = buffer.combine(y, got[4], async_finish=True)
        event.current_stream_wait()
        return got, out

    replay = replayable(rank, queue)
    for work in works[1:]:
        fresh = (*work.arguments(rank), work.combine_arguments(rank)[0])
        for tensor, new in zip((x, ids, weights, y), fresh, strict=True):
            tensor.copy_(new)
        got, out = replay()
        check_dispatch(rank, work, got)
        assert got[3] == []
        assert_bits(out, work.sums(rank, "rank"))
    assert buffer.runtime.stats()["host_waits"] == 0


@pytest.mark.parametrize("asynchronous", [False, True])
@on_drop_in(2, across=False)
def test_calls_wait_for_their_inputs_in_deterministic_mode(rank, asynchronous):
    buffer = deep_ep.Buffer(world(), 1 << 20)
    work = Work([40, 64], layout="rank")
    source, ids, weights = work.arguments(rank)
    results, want = work.combine_arguments(rank)[0], work.sums(rank, "rank")
    torch.use_deterministic_algorithms(True)
    try:
        for turn in range(8):
            flags = {"async_finish": asynchronous, "allocate_on_comm_stream": turn % 4 == 3}
            with rank.new_stream():
                rank.delay(0.005)
                x, y = source.clone(), results.clone()
                flags["previous_event"] = buffer.capture() if turn % 2 else deep_ep.EventOverlap()
                rank.delay(0.005)
                layout, _ = layout_of(buffer, ids, 12, **flags)
                got = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **layout, **flags)
                out, _, event = buffer.combine(y, got[4], **flags)
                # These would take the inputs' memory, if the calls did not hold it.
                del x, y
                junk = [torch.full_like(each, torch.nan) for each in (source, results)]
                assert (event.event is not None) == asynchronous
                with event:
                    junk.clear()
                check_dispatch(rank, work, got)
                assert_bits(out, want)
    finally:
        torch.use_deterministic_algorithms(False)


@on_drop_in(2, across=False)
def test_bad_arguments_are_named_and_send_nothing(rank):
    buffer = deep_ep.Buffer(world(), 1 << 20, explicitly_destroy=True)
    work = Work([4, 4], layout="rank")
    x, ids, weights = work.arguments(rank)
    layout, _ = layout_of(buffer, ids, 12)
    rows, *_, handle, _ = dispatch(rank, buffer, work)
    bad_ids = ids.clone().fill_(12)
    calls = {
        "is_token_in_rank is a NoneType": lambda: buffer.dispatch(x),
        r"is_token_in_rank has shape \[4, 2\]": lambda: buffer.dispatch(x[:3], **layout),
        "topk_weights was passed without": lambda: buffer.dispatch(x, topk_weights=weights, **layout),
        "topk_weights has dtype torch.float16": lambda: buffer.dispatch(
            x, topk_idx=ids, topk_weights=weights.half(), **layout
        ),
        "topk_idx was passed with handle": lambda: buffer.dispatch(x, handle, topk_idx=ids),
        "num_experts is 9000": lambda: buffer.get_dispatch_layout(ids, 9000),
        "num_experts is 13, which 2 ranks": lambda: buffer.get_dispatch_layout(ids, 13),
        "expert_alignment is 0": lambda: buffer.dispatch(x, expert_alignment=0, **layout),
        "config is a dict": lambda: buffer.dispatch(x, handle, config={}),
        "previous_event is a str": lambda: buffer.dispatch(x, handle, previous_event="now"),
        "12": lambda: buffer.dispatch(x, topk_idx=bad_ids, **layout_of(buffer, bad_ids, 12)[0]),
        r"handle\[2\] is not from a dispatch": lambda: buffer.combine(
            rows, tuple(map(torch.zeros_like, handle))
        ),
        "x has shape": lambda: buffer.combine(rows[1:], handle),
        "bias has dtype torch.float32": lambda: buffer.combine(rows, handle, bias=x.float()),
        "new_num_sms is 7": lambda: buffer.set_num_sms(7),
        "group and comm are None": lambda: deep_ep.Buffer(None),
        "explicitly_destroy is False": lambda: deep_ep.Buffer(world()).destroy(),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message) as caught:
            call()
        assert isinstance(caught.value, AssertionError)
        assert isinstance(caught.value, RuntimeError)
    check_combine(rank, buffer, work, handle)
    buffer.destroy()
    assert buffer.runtime is None
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.combine(rows, handle)
