"""Low-latency calls that have the forms of earlier ones, and so skip the checks."""

import weakref
from unittest import mock

import pytest
import torch

from deep_ep import _arguments
from dropin import on_drop_in, replayable
from ferry_ep import _launch_cache
from reference import assert_bits
from test_deep_ep_low_latency import MOST, check_handle, check_quantised, decode, low_latency_buffer, weighted


def round_trip(rank, buffer, work, change=lambda tensor: tensor, most=MOST, give_out=False, **options):
    """Checks every result. `change` gives each input another form."""
    x, ids, weights = map(change, work.arguments(rank))
    hooked = {"return_recv_hook": options.get("return_recv_hook", False)}
    rows, counts, handle, event, hook = buffer.low_latency_dispatch(x, ids, most, work.experts, **options)
    assert (event.event, hook is not None) == (None, hooked["return_recv_hook"])
    hook and hook()
    check_handle(rank, work, counts, handle)
    if options["use_fp8"]:
        check_quantised(rank, work, *rows, work.rows_shape(rank.index), "fp8", "column")
        assert rows[1].untyped_storage().nbytes() == len(rows[1]) * rows[1].stride(0) * 4
    else:
        work.check_rows(rank, rows)

    y, given = change(work.combine_arguments(rank)[0]), x.new_empty(x.shape) if give_out else None
    out, _, hook = buffer.low_latency_combine(y, ids, weights, handle, out=given, **hooked)
    hook and hook()
    assert given is None or out is given
    assert_bits(out, weighted(rank, work))


def counting_checks():
    return mock.patch.object(_arguments, "ids", wraps=_arguments.ids)


@on_drop_in(3)
def test_each_form_is_checked_once(rank):
    buffer = low_latency_buffer(rank, 256)
    ways = [
        {"use_fp8": False},
        {"use_fp8": True, "return_recv_hook": True},
        {"use_fp8": True, "give_out": True},
    ]
    for seed in range(3):
        with counting_checks() as checks:
            for tokens in ([8, 0, 5], [1, 8, 8]):
                for options in ways:
                    round_trip(rank, buffer, decode(tokens, hidden=256, seed=seed), **options)
        assert checks.call_count == (12 if seed == 0 else 0)


def only(dtype, change):
    return lambda tensor: change(tensor) if tensor.dtype is dtype else tensor


def in_wider_rows(tensor):
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]


def by_column(tensor):
    return tensor.mT.contiguous().mT


@on_drop_in(2, across=False)
def test_other_strides_types_and_padding_are_other_forms(rank):
    buffer = low_latency_buffer(rank)
    changes = [
        lambda tensor: tensor,
        only(torch.int64, torch.Tensor.int),
        only(torch.bfloat16, in_wider_rows),
    ]
    changes += [only(dtype, by_column) for dtype in (torch.bfloat16, torch.int64, torch.float32)]
    for seed in range(2):
        for change in changes:
            round_trip(rank, buffer, decode([8, 3], seed=seed), change, use_fp8=False)
        # Its columns of scales are padded from 10 rows to 12.
        round_trip(rank, buffer, decode([5, 3], most=5, seed=seed), most=5, use_fp8=True)


@on_drop_in(2, across=False)
def test_a_known_form_excuses_no_other(rank):
    buffer, work = low_latency_buffer(rank), decode([8, 8])
    round_trip(rank, buffer, work, use_fp8=False)
    x, ids, weights = work.arguments(rank)
    for arguments, message in (
        ((x.tolist(), ids, MOST), "x is a list"),
        ((x.to("meta"), ids, MOST), "x is on meta"),
        ((x, ids.float(), MOST), "topk_idx has dtype"),
        ((x, ids, [MOST]), "pass an integer"),
    ):
        with pytest.raises(ValueError, match=message):
            buffer.low_latency_dispatch(*arguments, 12, use_fp8=False)

    most = torch.tensor(MOST)
    buffer.low_latency_dispatch(x, ids, most, 12, use_fp8=False)
    with pytest.raises(ValueError, match="x has 8 tokens"):
        buffer.low_latency_dispatch(x, ids, most.sub_(1), 12, use_fp8=False)

    y = work.combine_arguments(rank)[0]
    _, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, MOST, 12, return_recv_hook=True)
    with pytest.raises(ValueError, match="call its hook first") as early:
        buffer.low_latency_combine(y, ids, weights, handle)
    hook()
    hook = buffer.low_latency_dispatch(x, ids, MOST, 12, return_recv_hook=True)[4]
    hook()
    with pytest.raises(ValueError, match="this hook has run already") as again:
        hook()
    assert early.type is again.type is _arguments.ArgumentError
    with pytest.raises(ValueError, match="topk_weights has dtype"):
        buffer.low_latency_combine(y, ids, weights.double(), handle)
    assert_bits(buffer.low_latency_combine(y, ids, weights, handle)[0], weighted(rank, work))
    assert not buffer.low_latency_combine(y, ids.fill_(-1), weights, handle)[0].any()


@on_drop_in(1)
def test_a_known_form_drops_no_option(rank):
    buffer, work = low_latency_buffer(rank), decode([8])
    x, ids, weights = work.arguments(rank)
    totals = torch.zeros(12, dtype=torch.int32, device=rank.device)
    for _ in range(2):
        round_trip(rank, buffer, work, use_fp8=False)
        _, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, 12, totals, use_fp8=False)
        assert len(buffer.low_latency_dispatch(x, ids, MOST, 12, use_fp8=False, topk_weights=weights)) == 7
        assert buffer.low_latency_dispatch(x, ids, MOST, 12, use_fp8=False, async_finish=True)[3].event
        y = work.combine_arguments(rank)[0]
        assert buffer.low_latency_combine(y, ids, weights, handle, async_finish=True)[1].event
        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
        out = buffer.low_latency_combine(torch.zeros_like(y), ids, weights, handle, zero_copy=True)[0]
        assert_bits(out, weighted(rank, work))
    assert torch.equal(totals, 2 * counts)


@on_drop_in(1)
def test_known_forms_get_results_of_their_own_and_take_turns(rank):
    buffer, works = low_latency_buffer(rank), [decode([8], seed=seed) for seed in range(20)]
    results, turns = [], []
    for work in works:
        results.append(buffer.low_latency_dispatch(*work.arguments(rank)[:2], MOST, 12, use_fp8=False))
        turns.append(buffer.get_next_low_latency_combine_buffer(results[-1][2]).data_ptr())
    events = {id(result[3]) for result in results}
    for work, (_, counts, handle, _, _) in zip(works, list(results), strict=True):
        check_handle(rank, work, counts, handle)
        _, ids, weights = work.arguments(rank)
        results.append(buffer.low_latency_combine(work.combine_arguments(rank)[0], ids, weights, handle))
        turns.append(buffer.get_next_low_latency_combine_buffer(handle).data_ptr())
        assert_bits(results[-1][0], weighted(rank, work))
        events.add(id(results[-1][1]))
    assert len(events) == 40
    assert turns[0] != turns[1]
    assert turns == turns[:2] * 20


@on_drop_in(2, across=False)
def test_a_graph_takes_the_addresses_of_its_own_call(rank):
    buffer, first, second = low_latency_buffer(rank), decode([8, 3]), decode([8, 3], seed=1)
    round_trip(rank, buffer, first, use_fp8=False)
    x, ids, weights = second.arguments(rank)
    y = second.combine_arguments(rank)[0]

    def queue():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, 12, use_fp8=False)
        return rows, buffer.low_latency_combine(y, ids, weights, handle)[0]

    replay = replayable(rank, queue)
    round_trip(rank, buffer, first, use_fp8=False)
    rows, out = replay()
    second.check_rows(rank, rows)
    assert_bits(out, weighted(rank, second))


@on_drop_in(1)
def test_a_dropped_buffer_frees_its_exchange_at_once(rank):
    buffer = low_latency_buffer(rank)
    for _ in range(2):
        round_trip(rank, buffer, decode([8]), use_fp8=False, return_recv_hook=True)
    backend = weakref.ref(buffer.runtime.backend)
    del buffer
    assert backend() is None


@on_drop_in(1)
def test_the_cache_is_bounded_and_holds_no_tensor(rank):
    buffer, seen = low_latency_buffer(rank), []

    def watch(tensor):
        seen.append(weakref.ref(tensor))
        return tensor

    with mock.patch.object(_launch_cache, "_MAX_FORMS", 2):
        for tokens in (1, 2, 3):
            round_trip(rank, buffer, decode([tokens]), watch, use_fp8=False)
        assert [each() for each in seen] == [None] * 12
        with counting_checks() as checks:
            round_trip(rank, buffer, decode([1]), use_fp8=False)
        assert checks.call_count == 2
