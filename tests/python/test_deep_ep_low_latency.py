"""DeepEP 1's Buffer in low-latency mode."""

import functools
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
import formats
from dropin import Work, assert_ints, layout_of, on_drop_in, refused, replayable, world
from reference import assert_bits

MOST = 8


def low_latency_buffer(rank, hidden=128, **options):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, hidden, rank.size, 12)
    return deep_ep.Buffer(world(), 0, size, low_latency_mode=True, **options)


def decode(tokens, most=MOST, **options):
    return Work(tokens, layout="masked", capacity=len(tokens) * most, **options)


def dispatch(rank, buffer, work, **options):
    x, ids, _ = work.arguments(rank)
    most = work.options["capacity"] // rank.size
    return buffer.low_latency_dispatch(x, ids, most, work.experts, **({"use_fp8": False} | options))


def combine(rank, buffer, work, handle, y=None, **options):
    _, ids, weights = work.arguments(rank)
    y = work.combine_arguments(rank)[0] if y is None else y
    return buffer.low_latency_combine(y, ids, weights, handle, **options)


def weighted(rank, work):
    return work.sums(rank, "column", (), weights=work.batches[rank.index].weights)


def check_handle(rank, work, counts, handle):
    origins, (local, rows) = work.origins[rank.index], work.rows_shape(rank.index)
    assert_ints(counts, work.counts(rank.index))
    tokens, ranges, *shape = handle
    assert shape == [rows // rank.size, work.hidden, work.experts]
    assert tokens.shape == (local, rows)
    assert_bits(tokens.cpu().flatten()[origins.defined], origins.token[origins.defined].int())
    from_rank = (origins.source.view(local, rows, 1) == torch.arange(rank.size)).sum(1)
    assert_bits(ranges, ((from_rank.cumsum(1) - from_rank) << 32) + from_rank)


def check_quantised(rank, work, data, scales, shape, name, layout, factor=None):
    defined = work.origins[rank.index].defined
    sent = [formats.quantize(x, name, factor, layout) for x in work.of_all("x")]
    want_data, want_scales = (work.gather(rank.index, each) for each in zip(*sent, strict=True))
    assert data.is_contiguous()
    assert data.dtype == want_data.dtype
    assert_bits(formats.as_bytes(data.flatten(0, 1))[defined], formats.as_bytes(want_data)[defined])
    stored = formats.read_scales(scales, layout, shape, want_scales)
    assert_bits(stored[defined], formats.as_bytes(want_scales)[defined])


@on_drop_in(3)
def test_round_trips_follow_the_contract(rank):
    buffer = low_latency_buffer(rank)
    totals, want_totals = torch.ones(4, dtype=torch.int32, device=rank.device), torch.ones(4)
    ways = ({}, {"async_finish": True}, {"return_recv_hook": True})
    for seed, tokens in enumerate(([8, 0, 5], [0, 0, 0], [1, 8, 8])):
        work = decode(tokens, seed=seed, topk=(5, 1, 12)[seed])
        for how in ways:
            rows, counts, handle, event, hook = dispatch(
                rank, buffer, work, cumulative_local_expert_recv_stats=totals, **how
            )
            assert (event.event is not None, hook is not None) == (how is ways[1], how is ways[2])
            with event:
                hook and hook()
            work.check_rows(rank, rows)
            check_handle(rank, work, counts, handle)
            want_totals += torch.tensor(work.counts(rank.index))

            given = rows.new_empty(tokens[rank.index], work.hidden) if seed else None
            out, event, hook = combine(rank, buffer, work, handle, out=given, use_logfmt=not how, **how)
            with event:
                hook and hook()
            assert given is None or out is given
            assert_bits(out, weighted(rank, work))
    assert_bits(totals, want_totals.int())


@on_drop_in(3, across=False)
def test_wait_costs_name_the_late_rank(rank):
    buffer, work = low_latency_buffer(rank), decode([8, 3, 5])
    handle = dispatch(rank, buffer, work)[2]
    for name, call in {
        "dispatch_wait_recv_cost_stats": lambda **costs: dispatch(rank, buffer, work, **costs),
        "combine_wait_recv_cost_stats": lambda **costs: combine(rank, buffer, work, handle, **costs),
    }.items():
        costs = torch.full((3,), 7, device=rank.device)
        dist.barrier()
        time.sleep(0.5 if rank.index == 1 else 0)
        call(**{name: costs})
        assert costs[rank.index] < 2e8
        assert costs.min() >= 7
        assert rank.index == 1 or costs.argmax() == 1


@on_drop_in(2)
def test_formats_have_the_contracts_bits_and_strides(rank):
    buffer, work = low_latency_buffer(rank, 1024), decode([8, 3], hidden=1024)
    factor = torch.tensor(37.5, device=rank.device)
    cases = [
        ({"use_fp8": True}, "fp8", "column"),
        ({"use_fp8": True, "round_scale": True}, "fp8_pow2", "column"),
        ({"use_fp8": True, "round_scale": True, "use_ue8m0": True}, "fp8_pow2", "packed"),
        ({"use_nvfp4": True, "x_global_scale": factor}, "nvfp4", "tiled"),
        (
            {"use_nvfp4": True, "x_global_scale": factor + torch.arange(6, device=rank.device)},
            "nvfp4",
            "tiled",
        ),
        ({"use_nvfp4": True, "x_global_scale": factor, "use_ue8m0": True}, "nvfp4_pow2", "tiled"),
        ({"use_nvfp4": True, "x_global_scale": factor, "use_ue8m0_for_sf": True}, "nvfp4_pow2", "tiled"),
    ]
    for options, name, layout in cases:
        data, scales = dispatch(rank, buffer, work, **options)[0]
        if layout == "tiled":
            assert (data.shape, scales.shape) == ((16, 512, 6), (32, 4, 1, 4, 16, 6))
            assert scales.dtype == (torch.float8_e4m3fn if name == "nvfp4" else torch.int8)
            scales = scales if name == "nvfp4" else scales.view(torch.float8_e8m0fnu)
            data, scales = data.permute(2, 0, 1), scales.permute(5, 2, 4, 0, 1, 3)
        else:
            words = 2 if layout == "packed" else 8
            assert (scales.shape, scales.stride()) == ((6, 16, words), (16 * words, 1, 16))
        check_quantised(rank, work, data, scales, (6, 16), name, layout, factor)


@on_drop_in(2)
def test_rows_that_are_fp4_already_keep_their_scales(rank):
    work = decode([8, 3])
    defined, ids = work.origins[rank.index].defined, work.arguments(rank)[1]
    x, scales = (each.to(rank.device) for each in formats.quantize(work.batches[rank.index].x, "nvfp4"))
    factors = [each.float().amax(1) for each in work.of_all("x")]
    for swizzle, shrink in ((True, False), (False, True)):
        buffer = low_latency_buffer(rank, enable_shrink=shrink)
        send = functools.partial(buffer.low_latency_dispatch_fp4, swizzle_scales=swizzle)
        (data, blocks, per_row), counts, handle, _, hook = send(
            x, scales, ids, MOST, 12, per_token_scale=factors[rank.index].to(x.device), return_recv_hook=True
        )
        hook()
        blocks, layout = (blocks.permute(5, 2, 4, 0, 1, 3), "tiled") if swizzle else (blocks, "row")
        check_quantised(rank, work, data, blocks, (6, 16), "nvfp4", layout)
        check_handle(rank, work, counts, handle)
        want = work.gather(rank.index, [each[:, None] for each in factors])
        assert_bits(per_row.cpu().view(-1, 1)[defined], want[defined])
        assert_bits(combine(rank, buffer, work, handle)[0], weighted(rank, work))
        assert len(send(x, scales, ids, MOST, 12)[0]) == 2
    refused(
        {
            "x has dtype torch.float32": lambda: send(x.float(), scales, ids, MOST, 12),
            "x_scales has shape": lambda: send(x, scales[:, :4], ids, MOST, 12),
            "a multiple of 64": lambda: send(x[:, :8], scales[:, :1], ids, MOST, 12, swizzle_scales=True),
        }
    )


@on_drop_in(3, across=False)
def test_weights_and_source_ranks_follow_the_counts(rank):
    buffer, work = low_latency_buffer(rank), decode([8, 2, 6])
    origins = work.origins[rank.index]
    _, counts, weights, ranks, handle, _, hook = dispatch(
        rank, buffer, work, topk_weights=work.arguments(rank)[2], return_recv_hook=True
    )
    hook()
    check_handle(rank, work, counts, handle)
    assert weights.shape == ranks.shape == (4, 24)
    assert_bits(
        weights.cpu().flatten()[origins.defined], work.ids_and_weights(rank.index)[1][origins.defined]
    )
    assert_bits(ranks.cpu().flatten()[origins.defined], origins.source[origins.defined].int())


@on_drop_in(2)
def test_two_calls_can_be_pending_and_hooks_keep_their_stream(rank):
    buffer = low_latency_buffer(rank)
    first, second = decode([8, 3]), decode([2, 8], seed=1)
    _, _, handle, _, hook = dispatch(rank, buffer, first, return_recv_hook=True)
    rows, _, other_handle, _, other_hook = dispatch(rank, buffer, second, return_recv_hook=True)
    with pytest.raises(ValueError, match="call its hook first"):
        combine(rank, buffer, first, handle)
    hook()
    out, _, hook = combine(rank, buffer, first, handle, return_recv_hook=True)
    with rank.new_stream():
        rank.delay(0.02)
        other_hook()
        hook()
    second.check_rows(rank, rows)
    assert_bits(out, weighted(rank, first))
    assert_bits(combine(rank, buffer, second, other_handle)[0], weighted(rank, second))


@on_drop_in(2, across=False)
def test_a_hook_that_is_called_twice_is_named(rank):
    buffer, work = low_latency_buffer(rank), decode([8, 3])
    for _ in range(2):  # The second calls of a form take another path.
        _, _, handle, _, hook = dispatch(rank, buffer, work, return_recv_hook=True)
        hook()
        out, _, last = combine(rank, buffer, work, handle, return_recv_hook=True)
        last()
        for each in (hook, last):
            refused({"^this hook has run already.*; call each hook once$": each})
        assert_bits(out, weighted(rank, work))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if not operation.is_view:
            self.names.add(operation.overloadpacket.__name__)
        return operation(*arguments, **(keywords or {}))


@on_drop_in(2, across=False)
def test_halves_need_no_peer_beside_them_and_no_torch_kernel(rank):
    buffer, work = low_latency_buffer(rank), decode([8, 8])
    x, ids, weights = work.arguments(rank)
    y, seen = work.combine_arguments(rank)[0], Operations()

    def in_turn(call, *arguments, **options):
        for turn in range(rank.size):
            if turn == rank.index:
                with seen:
                    result = call(*arguments, **options)
                rank.wait_for_device()
            dist.barrier()
        return result

    _, counts, handle, _, hook = in_turn(buffer.low_latency_dispatch, x, ids, MOST, 12, return_recv_hook=True)
    in_turn(hook)
    out, _, hook = in_turn(buffer.low_latency_combine, y, ids, weights, handle, return_recv_hook=True)
    in_turn(hook)
    check_handle(rank, work, counts, handle)
    assert_bits(out, weighted(rank, work))
    assert seen.names == {"new_empty", "new_empty_strided"}


@on_drop_in(2)
def test_zero_copy_reads_the_combine_buffer(rank):
    buffer, pending = low_latency_buffer(rank), []
    for work in (decode([8, 3]), decode([4, 4], seed=1)):
        rows, _, handle, _, _ = dispatch(rank, buffer, work)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(work.combine_arguments(rank)[0])
        pending.append(
            (work, *combine(rank, buffer, work, handle, rows, zero_copy=True, return_recv_hook=True))
        )
    for work, out, _, hook in pending:
        hook()
        assert_bits(out, weighted(rank, work))


@on_drop_in(2)
def test_combine_buffers_that_fit_are_in_the_window(rank):
    with pytest.raises(RuntimeError, match="direct_bytes is 1, but with enable_shrink"):
        low_latency_buffer(rank, direct_bytes=1, enable_shrink=True)
    work = decode([8, 3])
    y = work.combine_arguments(rank)[0]
    buffer, direct = low_latency_buffer(rank, direct_bytes=y.nbytes), []
    for _ in range(3):
        # Each call takes the other buffer, so two dispatches and a combine change the next combine's.
        rows, _, handle, _, _ = [dispatch(rank, buffer, work) for _ in range(2)][1]
        direct.append(
            buffer.runtime.backend.in_pool(buffer.get_next_low_latency_combine_buffer(handle).copy_(y))
        )
        assert_bits(combine(rank, buffer, work, handle, rows, zero_copy=True)[0], weighted(rank, work))
    assert direct == [True, False, True]


@on_drop_in(2)
def test_the_hinted_batch_travels_between_the_halves(rank):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(1024, 128, rank.size, 12)
    buffer = deep_ep.Buffer(world(), 0, size, low_latency_mode=True)
    work = decode([1024, 1000], most=1024)
    _, _, handle, _, hook = dispatch(rank, buffer, work, return_recv_hook=True)
    hook()
    out, _, hook = combine(rank, buffer, work, handle, return_recv_hook=True)
    hook()
    assert_bits(out, weighted(rank, work))
    assert buffer.runtime.stats()["fallbacks"] == 0


@pytest.mark.parametrize("blocks", [1, 4], ids=["src_signals", "comp_signal"])
@on_drop_in(2, across=False)
def test_overlapped_combine_waits_for_the_experts(rank, blocks):
    buffer, work = low_latency_buffer(rank), decode([8, 8])
    _, counts, handle, _, _ = dispatch(rank, buffer, work)
    _, ids, weights = work.arguments(rank)
    results, size = work.combine_arguments(rank)[0], 16 // blocks
    y, signals = torch.empty_like(results), counts.new_zeros(6, blocks)
    used = [(e, b) for e, count in enumerate(work.counts(rank.index)) for b in range(-(-count // size))]
    assert blocks == 1 or 6 < len(used) < 6 * blocks
    options = {"src_signals": signals.view(torch.uint32), "src_signal_expect_value": 3}
    if blocks > 1:
        options = {
            "comp_signal": signals.view(-1),
            "packed_recv_count": counts,
            "block_m": size,
            "threshold": 3,
        }

    def run_experts():
        for expert, block in reversed(used):
            rank.delay(0.003)
            y[expert].split(size)[block].copy_(results[expert].split(size)[block])
            signals[expert, block].fill_(3)

    def overlapped():
        out, _, hook = buffer.low_latency_combine(
            y, ids, weights, handle, return_recv_hook=True, overlap=True, **options
        )
        hook()
        return out

    # Loading a kernel can wait for one that runs, so all are loaded first.
    run_experts()
    overlapped()
    y.fill_(torch.nan)
    signals.zero_()
    rank.wait_for_device()
    thread = threading.Thread(target=run_experts)
    if rank.on_gpu:
        with rank.new_stream():
            run_experts()
    else:
        thread.start()
    assert_bits(overlapped(), weighted(rank, work))
    rank.wait_for_device() if rank.on_gpu else thread.join()


@pytest.mark.parametrize("most", [MOST, 600], ids=["one round", "streamed"])
@on_drop_in(2)
def test_combine_goes_by_the_ids_that_it_is_given(rank, most):
    buffer = low_latency_buffer(rank)
    x = torch.ones(most, 128, dtype=torch.bfloat16, device=rank.device)

    def times(*columns, dtype=torch.int64):
        return torch.tensor(columns, dtype=dtype, device=rank.device).repeat(most, 1)

    with torch.inference_mode():
        for hooked in (False, True, True):
            ids = times(0, 3)
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, most, 4, use_fp8=False)
            # Expert 0 gives 1, and expert 3 gives 8.
            y = rows * torch.tensor([[1, 2], [4, 8]], device=rank.device)[rank.index, :, None, None]

            def total(y, ids, *weights, handle=handle, hooked=hooked):
                out, _, hook = buffer.low_latency_combine(
                    y, ids, times(*weights, dtype=torch.float32), handle, return_recv_hook=hooked
                )
                hook and hook()
                return out.unique().tolist()

            assert total(y, times(3, 0), 2, 1) == [17]
            assert total(y, times(3, dtype=torch.int32), 2) == [16]
            assert total(y, times(-1, 0, 3), 5, 3, 1) == [11]
            ids[:, 1] = -1
            y[1] = torch.nan
            assert total(y, ids, 1, 1) == [1]

        def with_an_id_that_was_not_dispatched():
            total(y, times(0, 2), 1, 1)
            rank.wait_for_device()
            buffer.low_latency_dispatch(x, ids, most, 4)

        with pytest.raises(RuntimeError, match=r"topk_idx\[\d+, 1\] was an expert that the token was not"):
            with_an_id_that_was_not_dispatched()


@on_drop_in(2, across=False)
def test_a_combine_counts_each_weight_of_a_repeated_id_once(rank):
    buffer = low_latency_buffer(rank)
    x = torch.ones(1, 128, device=rank.device)
    weights = torch.tensor([[1.0, 2, 4, 8]], device=rank.device)

    def total(dispatched, given):
        sent, named = (torch.tensor([ids], device=rank.device) for ids in (dispatched, given))
        y, _, handle, _, _ = buffer.low_latency_dispatch(x.bfloat16(), sent, MOST, 12, use_fp8=False)
        out = buffer.low_latency_combine(y, named, weights, handle)[0]
        buffer.runtime.synchronize()
        return out.unique().item()

    assert total([0, 0, 3, 9], [3, 9, 0, 0]) == 15
    assert total([0, 0, 3, 9], [-1, -1, 0, -1]) == 4
    with pytest.raises(RuntimeError, match=r"topk_idx\[0, 1\] was an expert .* or not so often"):
        total([0, 9, 3, 4], [0, 0, 3, 4])
    assert total([0, 9, 3, 4], [0, 9, 3, 4]) == 15


@pytest.mark.parametrize(
    ("tokens", "most"), [([1, 1], 8), ([4, 513], 513), ([3, 2], 1024), ([128, 128], 128)], ids=str
)
@pytest.mark.parametrize("shrink", [False, True])
@on_drop_in(2)
def test_a_hooked_call_has_read_its_inputs_when_it_returns(rank, tokens, most, shrink):
    buffer = low_latency_buffer(rank, enable_shrink=shrink)
    for seed in range(2):  # The second time, the call is one of a known form.
        work = decode(tokens, most, seed=seed, experts=4, topk=2)
        inputs = x, ids, _ = [each.clone() for each in work.arguments(rank)]
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, most, 4, use_fp8=False, return_recv_hook=True
        )
        for each in inputs:
            each.zero_()
        hook()
        work.check_rows(rank, rows)

        inputs = [each.clone() for each in (work.combine_arguments(rank)[0], *work.arguments(rank)[1:])]
        out, _, hook = buffer.low_latency_combine(*inputs, handle, return_recv_hook=True)
        for each in inputs:
            each.zero_()
        hook()
        assert_bits(out, weighted(rank, work))


@on_drop_in(2)
def test_ranks_must_agree_on_the_most_tokens(rank):
    buffer, tokens = low_latency_buffer(rank), [2, 12][rank.index]
    x = torch.ones(tokens, 128, dtype=torch.bfloat16, device=rank.device)
    ids = torch.tensor([0, 2], device=rank.device).repeat(tokens, 1)

    def two_calls():
        for _ in range(2):
            buffer.low_latency_dispatch(x, ids, tokens, 4)
            rank.wait_for_device()

    with pytest.raises(
        RuntimeError, match="num_max_dispatch_tokens_per_rank is 2 on rank 0 and 12 on rank 1"
    ):
        two_calls()
    dist.barrier()


@on_drop_in(4, across=False)
def test_experts_that_the_ranks_cannot_share_equally_are_refused(rank):
    buffer, work = low_latency_buffer(rank), decode([2] * 4, experts=10)
    with pytest.raises(AssertionError, match="num_experts is 10, which 4 ranks cannot share equally"):
        dispatch(rank, buffer, work)


@on_drop_in(4, across=False)
def test_hooks_can_be_called_at_once_on_ranks_that_share_a_gpu(rank):
    buffer, work = low_latency_buffer(rank), decode([8] * 4)
    for _ in range(20):
        _, _, handle, _, hook = dispatch(rank, buffer, work, return_recv_hook=True)
        hook()
        out, _, hook = combine(rank, buffer, work, handle, return_recv_hook=True)
        hook()
    assert_bits(out, weighted(rank, work))


@on_drop_in(2)
def test_graphs_and_normal_calls_share_a_buffer_with_no_cleaning(rank):
    buffer = low_latency_buffer(rank)

    def graph(tokens, split):
        first = decode([tokens] * 2, tokens)
        x, ids, weights, y = inputs = (*first.arguments(rank), first.combine_arguments(rank)[0])

        def queue():
            rows, _, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, tokens, 12, use_fp8=False, return_recv_hook=split
            )
            hook and hook()
            out, _, hook = buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=split)
            hook and hook()
            return rows, out

        return inputs, replayable(rank, queue)

    graphs = {tokens: graph(tokens, split=tokens != 4) for tokens in (1, 4, 8)}
    large = Work([600, 0], layout="rank")
    x, ids, _ = large.arguments(rank)
    for seed, tokens in enumerate((8, 1, 4, 1)):
        work, (inputs, replay) = decode([tokens] * 2, tokens, seed=seed), graphs[tokens]
        for tensor, new in zip(inputs, (*work.arguments(rank), work.combine_arguments(rank)[0]), strict=True):
            tensor.copy_(new)
        rank.delay(0.005 * rank.index)
        rows, out = replay()
        work.check_rows(rank, rows)
        assert_bits(out, weighted(rank, work))
        large.check_rows(rank, buffer.dispatch(x, topk_idx=ids, **layout_of(buffer, ids, 12)[0])[0])


@on_drop_in(2, across=False)
def test_sizes_beyond_the_upstream_lists_work(rank):
    buffer = low_latency_buffer(rank)
    for hidden, topk, most in ((2880, 33, 3), (40, 2, 600)):
        work = decode([most, 1], most, experts=64 if topk > 2 else 6, hidden=hidden, topk=topk)
        rows, _, handle, _, _ = dispatch(rank, buffer, work)
        work.check_rows(rank, rows)
        assert_bits(combine(rank, buffer, work, handle)[0], weighted(rank, work))


@on_drop_in(2, across=False)
def test_bad_arguments_are_named_and_send_nothing(rank):
    buffer, work = low_latency_buffer(rank), decode([8, 8])
    x, ids, _ = work.arguments(rank)
    rows, counts, handle, _, _ = dispatch(rank, buffer, work)
    for message, options in {
        "round_scale=True": {"use_fp8": True, "use_ue8m0": True},
        "choose one": {"async_finish": True, "return_recv_hook": True},
        "dispatch_wait_recv_cost_stats has dtype": {"dispatch_wait_recv_cost_stats": counts[:2]},
        "cumulative_local_expert_recv_stats has shape": {"cumulative_local_expert_recv_stats": counts[:2]},
    }.items():
        with pytest.raises(AssertionError, match=message):
            dispatch(rank, buffer, work, **options)
    for message, options in {
        "use_logfmt and zero_copy": {"use_logfmt": True, "zero_copy": True},
        "get_next_low_latency_combine_buffer": {"zero_copy": True},
        "out has strides": {"out": x.T.contiguous().T},
        "src_signals is a NoneType": {"overlap": True},
        "comp_signal has shape": {"overlap": True, "comp_signal": counts, "block_m": 4},
    }.items():
        with pytest.raises(AssertionError, match=message):
            combine(rank, buffer, work, handle, **options)
    with pytest.raises(RuntimeError, match="x has 8 tokens, but num_max_dispatch_tokens_per_rank is 7"):
        buffer.low_latency_dispatch(x, ids, 7, 12)
    with pytest.raises(RuntimeError, match=r"handle is from Buffer\.low_latency_dispatch"):
        buffer.combine(rows, handle)
    with pytest.raises(RuntimeError, match="enable_shrink is False"):
        buffer.low_latency_clean_mask_buffer()
    assert_bits(combine(rank, buffer, work, handle)[0], weighted(rank, work))


@on_drop_in(1)
def test_a_dtype_that_cannot_be_quantised_is_named(rank):
    x, ids, _ = decode([2]).arguments(rank)
    with pytest.raises(ValueError, match=r"x has dtype torch\.float64, which cannot be quantised"):
        low_latency_buffer(rank).low_latency_dispatch(x.double(), ids, MOST, 12)
