"""DeepEP 2's ElasticBuffer."""

import contextlib
import functools
import itertools
import os
import re
import time
from unittest import mock

import pytest
import torch

import deep_ep
from deep_ep import _deferred
from dropin import Work, assert_ints, elastic, on_drop_in, replayable, treacherous, world
from formats import FP8
from reference import assert_bits

MOST, ALIGN = 16, 4
DEFERRED = {"async_with_compute_stream": True, "defer_epilogue": True}


def work_for(tokens, expand, sync=True, most=MOST, **options):
    """There are 3 experts on each rank, which is less than top-k."""
    rows = len(tokens) * most
    shape = {"align": ALIGN} if expand else {"layout": "rank"}
    if not sync:
        shape["capacity"] = -(-(rows * 3 + (ALIGN - 1) * 3) // ALIGN) * ALIGN if expand else rows
    return Work(tokens, 3 * len(tokens), **shape, **options)


def dispatch(rank, buffer, work, **options):
    sync = None if "capacity" not in work.options else False
    return buffer.dispatch(
        *work.arguments(rank),
        num_experts=work.experts,
        expert_alignment=ALIGN,
        do_expand=work.by_expert,
        do_cpu_sync=sync,
        do_zero_padding=work.by_expert,
        **options,
    )


def check_outputs(rank, work, rows, local_ids, weights):
    work.check_rows(rank, rows)
    defined = work.origins[rank.index].defined
    want_ids, want_weights = work.ids_and_weights(rank.index)
    if work.by_expert:
        assert local_ids is None
    else:
        assert_bits(local_ids.cpu()[defined], want_ids[defined])
        want_weights = work.gather(rank.index, work.of_all("weights"))
    assert_bits(weights.cpu()[defined], want_weights[defined])


def check_handle(rank, buffer, work, handle):
    sync, origins = "capacity" not in work.options, work.origins[rank.index]
    counts, aligned = work.counts(rank.index), work.counts(rank.index, ALIGN)
    assert isinstance(handle, deep_ep.EPHandle)
    assert (handle.do_expand, handle.num_experts) == (work.by_expert, work.experts)
    assert (handle.expert_alignment, handle.num_max_tokens_per_rank) == (ALIGN, MOST)
    assert handle.num_sms == buffer.get_theoretical_num_sms(work.experts, 5)
    assert_bits(handle.topk_idx, work.batches[rank.index].ids)
    assert handle.num_recv_tokens_per_expert_list == (aligned if sync else [])
    assert_ints(handle.num_unaligned_recv_tokens_per_expert, counts)
    last = counts if work.by_expert else aligned
    assert_ints(handle.psum_num_recv_tokens_per_expert, [sum(aligned[:e]) + last[e] for e in range(3)])
    per_rank, scaleup = work.tokens_from(rank.index), buffer.num_scaleup_ranks
    folded = [sum(per_rank[each::scaleup]) for each in range(scaleup)]
    assert_ints(handle.psum_num_recv_tokens_per_scaleup_rank, list(itertools.accumulate(folded)))
    assert handle.num_recv_tokens == (sum(per_rank) if sync else rank.size * MOST)
    assert not work.by_expert or handle.num_expanded_tokens == len(origins.source)
    assert isinstance(handle.dst_buffer_slot_idx, torch.Tensor)

    table = {}
    for row in (origins.source >= 0).nonzero()[:, 0].tolist():
        rows = table.setdefault(int(origins.source[row] * MOST + origins.token[row]), [-1] * 5)
        rows[origins.column[row]] = row
    metadata = handle.recv_src_metadata
    assert metadata.shape == (handle.num_recv_tokens, 7)
    assert_ints(metadata[: len(table), 0], sorted(table))
    assert not work.by_expert or metadata[: len(table), 2:].tolist() == [table[key] for key in sorted(table)]


def check_combine(rank, buffer, work, handle, weights, levels):
    batch = work.batches[rank.index]
    biases = tuple(treacherous(batch.x.shape, seed).to(rank.device) for seed in (70, 71))
    out, gathered, event = buffer.combine(work.combine_arguments(rank)[0], handle, weights, biases)
    assert event.event is None
    assert_bits(out, work.sums(rank, "column", levels, biases))
    assert_bits(gathered, batch.weights.where(batch.ids >= 0, 0))


@on_drop_in(4)
def test_round_trips_follow_the_contract(rank):
    buffer = elastic()
    nodes = {None: (1, 4), "tcp": (2, 2), "shm": (2, 3)}[rank.provider]
    assert buffer.get_physical_domain_size() == nodes
    assert buffer.get_logical_domain_size() == ((2, 2) if rank.provider == "tcp" else (1, 4))
    assert buffer.scaleout_rank_idx * buffer.num_scaleup_ranks + buffer.scaleup_rank_idx == buffer.rank_idx
    for expand, sync in itertools.product((False, True), repeat=2):
        fp8 = expand != sync
        work = work_for([16, 0, 7, 3], expand, sync, dtype=FP8 if fp8 else torch.bfloat16, hidden=256)
        totals = torch.ones(3, dtype=torch.int32, device=rank.device)
        *outputs, handle, event = dispatch(
            rank, buffer, work, cumulative_local_expert_recv_stats=totals, use_tma_aligned_col_major_sf=expand
        )
        assert event.event is None
        check_outputs(rank, work, *outputs)
        check_handle(rank, buffer, work, handle)
        assert_ints(totals, [count + 1 for count in work.counts(rank.index)])
        if fp8:
            scales = outputs[0][1]
            assert scales.stride() == ((1, len(scales) + -len(scales) % 4) if expand else (2, 1))
        levels = ("rank", "node") if buffer.num_scaleout_ranks > 1 else ("rank",) if expand else ()
        check_combine(rank, buffer, work, handle, outputs[2], levels)

        if not expand:
            outputs[1].fill_(7)
        handle.num_unaligned_recv_tokens_per_expert.cumsum_(0)
        x, _, weights = work.arguments(rank)
        *outputs, same, _ = buffer.dispatch(x, None, weights, totals, handle=handle, do_expand=expand)
        assert same is handle
        assert_ints(totals, [2 * count + 1 for count in work.counts(rank.index)])
        check_outputs(rank, work, *outputs)


@on_drop_in(3)
def test_single_reduction_rounds_once(rank):
    buffer = elastic(allow_multiple_reduction=False)
    for expand, tokens in itertools.product((False, True), ([9, 16, 2], [0, 0, 0])):
        work = work_for(tokens, expand)
        _, _, weights, handle, _ = dispatch(rank, buffer, work)
        check_handle(rank, buffer, work, handle)
        check_combine(rank, buffer, work, handle, weights, levels=())


@on_drop_in(3)
def test_without_hybrid_mode_no_node_is_rounded(rank):
    buffer = elastic(allow_hybrid_mode=False)
    for expand in (False, True):
        work = work_for([9, 16, 2], expand)
        _, _, weights, handle, _ = dispatch(rank, buffer, work)
        check_combine(rank, buffer, work, handle, weights, levels=("rank",))


@on_drop_in(2)
def test_graphs_with_their_own_caps_replay_in_any_order(rank):
    buffer = elastic()

    def graph(most, expand):
        first = work_for([most] * 2, expand, False, most)
        *tokens, y = inputs = (*first.arguments(rank), first.combine_arguments(rank)[0])
        options = {"num_max_tokens_per_rank": most, "expert_alignment": ALIGN, "do_expand": expand}

        def queue():
            *outputs, handle, event = buffer.dispatch(
                *tokens, num_experts=6, do_cpu_sync=False, async_with_compute_stream=True, **options
            )
            event.current_stream_wait()
            return outputs, buffer.combine(y, handle, allocate_on_comm_stream=True)[0]

        return inputs, replayable(rank, queue)

    graphs = {most: graph(most, expand=most == 4) for most in (1, 4, 32)}
    for seed, most in enumerate((32, 1, 4, 1)):
        work, (inputs, replay) = work_for([most] * 2, most == 4, False, most, seed=seed), graphs[most]
        for tensor, new in zip(inputs, (*work.arguments(rank), work.combine_arguments(rank)[0]), strict=True):
            tensor.copy_(new)
        outputs, out = replay()
        check_outputs(rank, work, *outputs)
        assert_bits(out, work.sums(rank, "column"))


@on_drop_in(2, across=False)
def test_work_follows_events_and_the_buffers_stream(rank):
    buffer, work = elastic(), work_for([16, 9], expand=True)
    x, ids, weights = work.arguments(rank)
    options = {"num_experts": 6, "expert_alignment": ALIGN, "do_expand": True}
    for name in ("previous_event", None):
        late = torch.zeros_like(x)
        rank.wait_for_device()
        on_own = torch.cuda.stream(buffer.get_comm_stream()) if name is None and rank.on_gpu else None
        with on_own or rank.new_stream():
            rank.delay(0.02)
            late.copy_(x)
            events = {} if name is None else {name: buffer.capture()}
        *outputs, handle, event = buffer.dispatch(
            late, ids, weights, async_with_compute_stream=name is not None, **options, **events
        )
        check_handle(rank, buffer, work, handle) if name is None else handle.recv_src_metadata
        with event:
            assert handle.topk_idx is not ids
        check_outputs(rank, work, *outputs)
    assert buffer.dispatch(x, ids, do_handle_copy=False, **options)[3].topk_idx is ids


@on_drop_in(2)
def test_barrier_waits_for_all_ranks(rank):
    buffer = elastic(explicitly_destroy=True)
    assert deep_ep.get_physical_domain_size(world()) == ((2, 1) if rank.provider else (1, 2))
    assert deep_ep.get_logical_domain_size(world(), allow_hybrid_mode=False) == (1, 2)
    buffer.barrier(with_cpu_sync=True)
    start = time.monotonic()
    time.sleep(0.1 * rank.index)
    arrived = time.monotonic()
    buffer.barrier(use_comm_stream=False, with_cpu_sync=True)
    left, arrivals = time.monotonic(), [None] * 2
    torch.distributed.all_gather_object(arrivals, arrived)
    assert start < max(arrivals) < left
    buffer.destroy()
    buffer.destroy()
    assert buffer.runtime is None


@on_drop_in(2)
def test_domain_sizes_are_local_once_they_are_known(rank):
    asked, used = (torch.distributed.new_group(backend="gloo") for _ in range(2))
    want = (2, 1) if rank.provider else (1, 2)
    assert deep_ep.get_physical_domain_size(asked) == want
    buffer = deep_ep.ElasticBuffer(used, 0, allow_hybrid_mode=False)
    with mock.patch.object(torch.distributed, "all_gather_object", side_effect=AssertionError):
        for group in (asked, used):
            assert deep_ep.get_physical_domain_size(group) == deep_ep.get_logical_domain_size(group) == want
        assert deep_ep.get_physical_domain_size(buffer) == want
        assert deep_ep.get_logical_domain_size(buffer) == (1, 2)


@pytest.mark.parametrize("expand", [False, True])
@on_drop_in(2)
def test_ranks_must_agree_on_the_most_tokens(rank, expand):
    buffer, tokens = elastic(), (2, 12)[rank.index]
    x = torch.ones(tokens, 128, dtype=torch.bfloat16, device=rank.device)
    ids = torch.tensor([[0, 2]] * tokens, device=rank.device)

    def queue_and_wait():
        buffer.dispatch(
            x, ids, num_experts=4, num_max_tokens_per_rank=tokens, do_cpu_sync=False, do_expand=expand
        )
        buffer.runtime.synchronize()

    with pytest.raises(RuntimeError, match="num_max_tokens_per_rank") as caught:
        queue_and_wait()
    assert {"2", "12"} <= set(re.findall(r"\d+", str(caught.value)))


@on_drop_in(1)
def test_the_timeout_is_the_callers_or_else_the_environments(rank):
    def timeout(**options):
        return deep_ep.ElasticBuffer(world(), 0, **options).runtime._timeout

    with mock.patch.dict(os.environ, FERRY_TIMEOUT="7"):
        assert (timeout(), timeout(num_gpu_timeout_secs=100)) == (7, 100)
        del os.environ["FERRY_TIMEOUT"]
        assert timeout() == 100


@on_drop_in(2)
def test_the_constructors_shape_needs_no_larger_window(rank):
    """So the first call may be one in a graph."""
    buffer, work = elastic(num_bytes=0, hidden=16384, num_topk=32), Work([2, 3], 64, 16384, 32, layout="rank")
    first_window = buffer.runtime.window_bytes
    x, ids, _ = work.arguments(rank)
    work.check_rows(rank, buffer.dispatch(x, ids, num_experts=64)[0])
    assert buffer.runtime.window_bytes == first_window


@on_drop_in(2, across=False)
def test_deep_eps_widest_routing_needs_no_larger_window(rank):
    buffer = deep_ep.ElasticBuffer(world(), 0, 0, 4)
    first_window = buffer.runtime.window_bytes
    for hidden, topk in ((8192, 32), (16384, 16)):
        work = Work([2, 3], 2048, hidden, topk, layout="rank")
        rows, _, weights, handle, _ = buffer.dispatch(*work.arguments(rank), num_experts=2048)
        buffer.combine(rows, handle, weights)
    assert buffer.runtime.window_bytes == first_window


@on_drop_in(2)
def test_the_shape_of_a_size_hint_needs_no_larger_window(rank):
    size = deep_ep.ElasticBuffer.get_buffer_size_hint(world(), 4, 16384, 32)
    buffer, work = deep_ep.ElasticBuffer(world(), size, 0, 4), Work([2, 3], 64, 16384, 32, layout="rank")
    first_window = buffer.runtime.window_bytes
    work.check_rows(rank, buffer.dispatch(*work.arguments(rank), num_experts=64)[0])
    assert buffer.runtime.window_bytes == first_window


@pytest.mark.parametrize("provider", [None, "tcp"])
@on_drop_in(2)
def test_any_row_that_deep_ep_takes_may_first_come_in_a_graph(rank):
    buffer = deep_ep.EPBuffer(world(), 0, 2)
    first_window = buffer.runtime.window_bytes
    options = {"hidden": 40_000, "topk": 32, "layout": "rank", "capacity": 4}
    scaled, work = Work([2, 2], 32, dtype=FP8, **options), Work([2, 2], 32, **options)
    scaled_arguments, arguments = scaled.arguments(rank), work.arguments(rank)
    y, bias = work.combine_arguments(rank)[0], treacherous((2, work.hidden), 70).to(rank.device)

    graph = torch.cuda.CUDAGraph() if rank.on_gpu else None
    with torch.cuda.graph(graph) if graph else contextlib.nullcontext():
        scaled_outputs = buffer.dispatch(*scaled_arguments, num_experts=32, do_cpu_sync=False)[:3]
        *outputs, handle, _ = buffer.dispatch(*arguments, num_experts=32, do_cpu_sync=False)
        sums = [buffer.combine(y, handle, outputs[2], bias)[:2]]
        sums.append(buffer.combine(y, handle, outputs[2], bias, **DEFERRED).wait())
    graph and graph.replay()

    check_outputs(rank, scaled, *scaled_outputs)
    check_outputs(rank, work, *outputs)
    batch = work.batches[rank.index]
    for out, gathered in sums:
        assert_bits(out, work.sums(rank, "column", biases=[bias]))
        assert_bits(gathered, batch.weights.where(batch.ids >= 0, 0))
    assert buffer.runtime.window_bytes == first_window


@pytest.mark.parametrize("provider", ["tcp"])
@on_drop_in(2)
def test_ids_of_many_experts_need_no_larger_messages(rank):
    """A map of so many would. From 29 nodes on, that holds for 1,024 experts."""
    buffer, work = deep_ep.ElasticBuffer(world(), 64 << 20, 0, 4), Work([2, 3], 8192, layout="rank")
    first_window = buffer.runtime.window_bytes
    work.check_rows(rank, buffer.dispatch(*work.arguments(rank), num_experts=8192)[0])
    assert buffer.runtime.window_bytes == first_window


class AfterPeersCall(deep_ep.EventHandle):
    """On rank 0, an event that comes only when rank 1 has finished its call, and after `write`."""

    def __init__(self, write=lambda: None):
        super().__init__()
        self.write = write

    def current_stream_wait(self):
        torch.distributed.barrier()
        self.write()


@on_drop_in(2, across=False)
def test_peers_do_not_wait_for_the_event_before_the_epilogue(rank):
    buffer, work = elastic(), work_for([16, 9], expand=True)

    def call(function, write=lambda: None):
        if rank.index == 0:
            return function(previous_event_before_epilogue=AfterPeersCall(write))
        write()
        results = function()
        rank.wait_for_device()
        torch.distributed.barrier()
        return results

    y, want_bias = work.combine_arguments(rank)[0], treacherous(work.batches[rank.index].x.shape, 70)
    given_bias = want_bias.to(rank.device)
    bias = torch.full_like(given_bias, torch.nan)
    *outputs, handle, _ = call(functools.partial(dispatch, rank, buffer, work))
    check_outputs(rank, work, *outputs)
    assert_bits(call(functools.partial(buffer.combine, y, handle))[0], work.sums(rank, "column"))
    out = call(functools.partial(buffer.combine, y, handle, bias=bias), lambda: bias.copy_(given_bias))[0]
    assert_bits(out, work.sums(rank, "column", biases=[want_bias]))


def ep_buffer(**options):
    return deep_ep.EPBuffer(world(), None, MOST, 128, num_gpu_timeout_secs=20, **options)


@pytest.mark.parametrize("expand", [False, True])
@on_drop_in(2)
def test_ep_buffer_returns_results_at_once_or_from_the_wait(rank, expand):
    buffer, work = ep_buffer(), work_for([16, 9], expand)
    *outputs, handle, _ = dispatch(rank, buffer, work)
    check_outputs(rank, work, *outputs)
    check_combine(rank, buffer, work, handle, outputs[2], ("rank",))
    deep_ep.comm.barrier(buffer, wait_comm_stream=False)

    event = dispatch(rank, buffer, work, **DEFERRED)
    *outputs, handle = event.wait()
    assert event.wait() is None
    check_outputs(rank, work, *outputs)
    check_handle(rank, buffer, work, handle)
    y, batch = work.combine_arguments(rank)[0], work.batches[rank.index]
    out, weights = buffer.combine(y, handle, outputs[2], **DEFERRED).current_stream_wait(release_handle=True)
    assert_bits(out, work.sums(rank, "column"))
    assert_bits(weights, batch.weights.where(batch.ids >= 0, 0))

    # As when a shared expert writes the bias while the rows travel.
    bias = torch.full_like(out, torch.nan)
    event = buffer.combine(y, handle, bias=bias, **DEFERRED)
    rank.delay(0.01)
    bias.copy_(treacherous(bias.shape, 70))
    assert_bits(event.wait()[0], work.sums(rank, "column", biases=[bias]))


@on_drop_in(2)
def test_ep_buffer_sums_into_fp32(rank):
    buffer = ep_buffer()
    x = torch.ones(3, 128, dtype=torch.bfloat16, device=rank.device)
    ids = torch.tensor([[0, 2]] * 3, device=rank.device)
    for expand in (False, True):
        rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=4, do_expand=expand)
        out = buffer.combine(rows * (1, 512)[rank.index], handle, bias=x / 4, use_fp32_output=True)[0]
        assert_bits(out, torch.full((3, 128), 513.25))


@pytest.mark.parametrize("multiple", [True, False])
@on_drop_in(4)
def test_fp32_sums_keep_the_rounding_of_their_partials(rank, multiple):
    buffer = ep_buffer(allow_multiple_reduction=multiple)
    levels = ("rank", "node") if buffer.num_scaleout_ranks > 1 else ("rank",)
    for expand, sync in ((False, True), (True, True), (True, False)):
        work = work_for([16, 0, 7, 12], expand, sync)
        _, _, weights, handle, _ = dispatch(rank, buffer, work)
        batch, y = work.batches[rank.index], work.combine_arguments(rank)[0]
        bias = torch.full(batch.x.shape, torch.nan, dtype=torch.bfloat16, device=rank.device)
        event = buffer.combine(y, handle, weights, bias, use_fp32_output=True, **DEFERRED)
        bias.copy_(treacherous(bias.shape, 70))
        rounded = levels if buffer.allow_multiple_reduction else ()
        want = work.sums(rank, "column", rounded, [bias], dtype=torch.float32)
        for out, gathered, *_ in (
            event.wait(),
            buffer.combine(y, handle, weights, bias, use_fp32_output=True),
        ):
            assert_bits(out, want)
            assert_bits(gathered, batch.weights.where(batch.ids >= 0, 0))


def in_turn(rank, call):
    """Rank 1 makes the call only after rank 0 has."""
    if rank.index == 1:
        torch.distributed.barrier()
    result = call()
    if rank.index == 0:
        torch.distributed.barrier()
    return result


@on_drop_in(2)
def test_a_deferred_dispatch_returns_before_its_peers_call(rank):
    buffer, work = ep_buffer(), work_for([16, 9], expand=True)
    x, ids, weights = (each.clone() for each in work.arguments(rank))
    options = {"num_experts": 6, "expert_alignment": ALIGN, "do_expand": True} | DEFERRED
    with torch.inference_mode(), mock.patch.object(_deferred, "PATIENCE_SECONDS", 0.01):
        totals = torch.zeros(3, dtype=torch.int32, device=rank.device)
        event = in_turn(rank, lambda: buffer.dispatch(x, ids, weights, totals, **options))
    deep_ep.comm.barrier(buffer, wait_comm_stream=False)
    *outputs, handle = in_turn(rank, event.wait)
    check_outputs(rank, work, *outputs)
    check_handle(rank, buffer, work, handle)
    assert_ints(totals, work.counts(rank.index))


@pytest.mark.parametrize("tokens", [16, 1100])
@on_drop_in(2)
def test_a_deferred_combine_leaves_only_the_bias_to_its_wait(rank, tokens):
    buffer, work = ep_buffer(), work_for([tokens, 9], expand=False, hidden=8)
    handle = dispatch(rank, buffer, work, num_max_tokens_per_rank=tokens)[3]
    y = work.combine_arguments(rank)[0].clone()
    bias = y.new_full(work.batches[rank.index].x.shape, torch.nan)
    for _ in range(5):  # Nothing waits for these.
        buffer.combine(y, handle, bias=bias, **DEFERRED)
    event = buffer.combine(y, handle, bias=bias, **DEFERRED)
    for _ in range(5):  # Nor do these wait for its epilogue.
        buffer.combine(y, handle)
    rank.wait_for_device()
    y.fill_(torch.nan)
    bias.copy_(treacherous(bias.shape, 70))

    def wait():
        return event.wait()[0].cpu()

    assert_bits(in_turn(rank, wait), work.sums(rank, "column", biases=[bias]))


@pytest.mark.parametrize(("tokens", "fp32_rank"), [(16, None), (16, 0), (600, None), (600, 0), (600, 1)])
@on_drop_in(2)
def test_ranks_may_take_turns_at_an_epilogue_with_weights(rank, tokens, fp32_rank):
    in_fp32 = rank.index == fp32_rank
    buffer, work = ep_buffer(), work_for([tokens, 9], expand=False, hidden=8)
    _, _, weights, handle, _ = dispatch(rank, buffer, work, num_max_tokens_per_rank=tokens)
    batch, y = work.batches[rank.index], work.combine_arguments(rank)[0]
    # Only rank 1 has a bias, and it writes that once rank 0 has its sums.
    biases = [y.new_full(batch.x.shape, torch.nan) for _ in range(rank.index)]
    event = buffer.combine(y, handle, weights, tuple(biases), use_fp32_output=in_fp32, **DEFERRED)

    def wait():
        for bias in biases:
            bias.copy_(treacherous(bias.shape, 70))
        return [each.cpu() for each in event.wait()]

    out, gathered = in_turn(rank, wait)
    dtype = torch.float32 if in_fp32 else torch.bfloat16
    assert_bits(out, work.sums(rank, "column", biases=biases, dtype=dtype))
    assert_bits(gathered, batch.weights.where(batch.ids >= 0, 0))


@pytest.mark.parametrize("options", [{}, {"allow_multiple_reduction": False}, {"allow_hybrid_mode": False}])
@on_drop_in(4)
def test_a_late_bias_gives_the_bits_of_an_early_one(rank, options):
    buffer = ep_buffer(**options)
    for expand in (False, True):
        work = work_for([600, 0, 7, 12], expand, hidden=8)
        _, _, weights, handle, _ = dispatch(rank, buffer, work, num_max_tokens_per_rank=600)
        y, shape = work.combine_arguments(rank)[0], work.batches[rank.index].x.shape
        biases = tuple(treacherous(shape, seed).to(rank.device) for seed in (70, 71))
        late = buffer.combine(y, handle, weights, biases, **DEFERRED).wait()
        early = buffer.combine(y, handle, weights, biases)
        assert_bits(late[0], early[0])
        assert_bits(late[1], early[1])


@on_drop_in(1)
def test_ep_buffer_refuses_what_upstream_does(rank):
    buffer, work = ep_buffer(lb_allocation_plan_or_num_bytes=2 << 20), Work([4], 6, layout="rank")
    assert buffer.num_bytes % deep_ep.get_num_allocation_alignment() == 0
    rows, _, _, handle, _ = dispatch(rank, buffer, work)
    for message, call in {
        "do_handle_copy is True": lambda: dispatch(rank, buffer, work, do_handle_copy=True),
        "async_with_compute_stream=True": lambda: buffer.combine(rows, handle, defer_epilogue=True),
        "bias has shape": lambda: buffer.combine(
            rows, handle, bias=rows[:1], async_with_compute_stream=True, defer_epilogue=True
        ),
    }.items():
        with pytest.raises(AssertionError, match=message):
            call()


@on_drop_in(2, across=False)
def test_a_silent_rank_is_named_after_the_timeout(rank):
    buffer = elastic(num_gpu_timeout_secs=1)
    if rank.index == 0:
        with pytest.raises(RuntimeError, match="rank 1") as caught:
            dispatch(rank, buffer, work_for([4, 4], expand=False))
        assert caught.value.ranks == [1]
    rank.wait_for_device()
    torch.distributed.barrier()


@on_drop_in(2, across=False)
def test_bad_arguments_are_named_and_send_nothing(rank):
    buffer, work = elastic(), work_for([9, 9], expand=True)
    x, ids, _ = work.arguments(rank)
    rows, _, weights, handle, _ = dispatch(rank, buffer, work)
    calls = {
        "num_experts is None": lambda: buffer.dispatch(x, ids),
        "topk_idx is a NoneType": lambda: buffer.dispatch(x, num_experts=6),
        "x has 9 tokens, but num_max_tokens_per_rank is 8": lambda: dispatch(
            rank, buffer, work, num_max_tokens_per_rank=8
        ),
        "topk_idx was passed with handle": lambda: buffer.dispatch(x, ids, handle=handle, do_expand=True),
        "do_cpu_sync was passed": lambda: buffer.dispatch(x, handle=handle, do_cpu_sync=True, do_expand=True),
        "do_expand is False": lambda: buffer.dispatch(x, handle=handle),
        "num_experts is 8, but the handle has 6": lambda: buffer.dispatch(
            x, handle=handle, do_expand=True, num_experts=8
        ),
        "handle is a tuple": lambda: buffer.combine(rows, ()),
        "topk_weights has shape": lambda: buffer.combine(rows, handle, weights[:, None]),
        "num_sms is -1": lambda: buffer.combine(rows, handle, num_sms=-1),
        "hidden is 0": lambda: elastic(hidden=0),
    }
    for message, call in calls.items():
        with pytest.raises(AssertionError, match=message):
            call()
    check_combine(rank, buffer, work, handle, weights, ("rank",))
