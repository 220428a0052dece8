"""Mistakes that could go unnoticed. Each gives the right result, or an error that names it."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferry_ep
import ferry_ep.nn
from ranks import ONLY_ON_GPU, on_ranks
from test_faults import Trip, exchange


def ones(rank, tokens=4, hidden=512, dtype=torch.bfloat16):
    return torch.ones(tokens, hidden, dtype=dtype, device=rank.device)


def choosing(rank, *experts, tokens=4):
    return torch.tensor(experts, device=rank.device).repeat(tokens, 1)


def round_trip(ex, *arguments, **options):
    got = ex.dispatch(*arguments, **options)
    out = ex.combine(got.x, got.route)
    ex.synchronize()
    return out


@on_ranks(2)
def test_rows_beyond_a_capacity_are_an_error_unless_they_are_to_be_dropped(rank):
    with rank.exchange() as ex:
        inputs, masked = (ones(rank), choosing(rank, 0, -1)), {"layout": "masked", "capacity": 6}
        cause = ["capacity is 6, and a dispatch brought this rank 2 rows", "brought rank 0 more rows"][
            rank.index
        ]
        with pytest.raises(ferry_ep.Error, match=f"{cause}.*drop=True"):
            round_trip(ex, *inputs, **masked)
        assert (
            round_trip(ex, *inputs, **masked, drop=True)[:, 0].tolist() == [[1] * 4, [1, 1, 0, 0]][rank.index]
        )
        with pytest.raises(ValueError, match="drop is True, but capacity is None"):
            ex.dispatch(*inputs, drop=True)

        experts = ferry_ep.nn.Experts(ex, 16, torch.bfloat16)

        def layer():
            with torch.no_grad(), ferry_ep.nn.fixed_capacity(experts, 6):
                experts(*inputs, ones(rank, hidden=2))
            ex.synchronize()

        with pytest.raises(ferry_ep.Error, match=cause):
            layer()


@on_ranks(1)
def test_the_combines_of_other_routes_do_not_hide_lost_rows(rank):
    with rank.exchange() as ex:
        inputs = ones(rank), choosing(rank, 0, 3)
        ex.dispatch(*inputs, capacity=1)
        rank.wait_for_device()
        for _ in range(3):
            got = ex.dispatch(*inputs, capacity=8)
            ex.combine(got.x, got.route)
        with pytest.raises(ferry_ep.Error, match="capacity is 1, and a dispatch brought this rank 7 rows"):
            ex.dispatch(*inputs)
        for _ in range(6):
            round_trip(ex, *inputs)


@ONLY_ON_GPU
@on_ranks(2)
def test_a_graph_that_loses_rows_gives_nan_and_an_error(rank):
    with rank.exchange() as ex:
        x, ids, graph = ones(rank), choosing(rank, 2 * rank.index, -1), torch.cuda.CUDAGraph()
        round_trip(ex, x, ids, capacity=6)
        with torch.cuda.graph(graph):
            got = ex.dispatch(x, ids, capacity=6)
            out = ex.combine(got.x, got.route)
        ids[:, 0] = 0
        graph.replay()
        assert out.isnan().all()
        with pytest.raises(ferry_ep.Error, match="drop=True"):
            ex.synchronize()
        graph.replay()
        rank.wait_for_device()
        with pytest.raises(ferry_ep.Error, match="drop=True"):
            ex.check()
        ids[:, 0] = 2 * rank.index
        graph.replay()
        assert torch.equal(out, x)
        ex.check()
        ids[0, 1] = 77
        graph.replay()
        rank.wait_for_device()
        with pytest.raises(ferry_ep.Error, match="is 77"):
            ex.check()


@pytest.mark.parametrize("tokens", [4, 600])
@on_ranks(2)
def test_a_split_call_outlives_its_tensors(rank, tokens):
    def discard(*tensors):
        for tensor in tensors:
            tensor.set_(tensor.new_empty(0))
        return [ones(rank, rows) * 7 for rows in (tokens, tokens, 2 * tokens, 2 * tokens)]

    with rank.exchange() as ex:
        x, ids = ones(rank, tokens), choosing(rank, 0, 2, tokens=tokens)
        pending = ex.send_dispatch(x, ids)
        junk = discard(x, ids)
        got = pending.receive()
        y = got.x.clone()
        pending = ex.send_combine(y, got.route)
        junk += discard(y)
        assert torch.equal(pending.receive(), ones(rank, tokens) * 2)


@on_ranks(1)
def test_changing_a_tensor_between_the_halves_is_an_error(rank):
    with rank.exchange() as ex:
        both, ids = ones(rank, 8), choosing(rank, 0, 2)
        pending = ex.send_dispatch(both[:4], ids)
        both[4:] = 3  # The other micro-batch.
        got = pending.receive()
        y = got.x.clone()
        pending = ex.send_combine(y, got.route, ready=torch.ones_like(got.counts))
        y.copy_(got.x)  # As the experts would.
        assert (pending.receive() == 2).all()
        for given in (y, y[None].view(y.shape)):
            pending = ex.send_combine(given, got.route)
            y.zero_()
            with pytest.raises(ferry_ep.Error, match="y was written between the halves"):
                pending.receive()
        pending = ex.send_combine(y, got.route)
        rank.wait_for_device()
        y.untyped_storage().resize_(0)
        with pytest.raises(ferry_ep.Error, match="the storage of y was resized"):
            pending.receive()


@on_ranks(2, across=False)
def test_no_peer_gets_rows_that_were_written_between_the_halves(rank):
    with rank.exchange(timeout=1) as ex:
        got = ex.dispatch(ones(rank, 600), choosing(rank, 0, 2, tokens=600))
        pending = ex.send_combine(got.x, got.route)
        if rank.index == 1:
            got.x.zero_()

        def finish():
            pending.receive()
            ex.synchronize()

        with pytest.raises(ferry_ep.Error, match=["rank 1 did not answer", "y was written"][rank.index]):
            finish()
        ex.step = 0
        ex.exclude([])
        assert (round_trip(ex, ones(rank), choosing(rank, 0, 2)) == 2).all()


@on_ranks(1)
def test_both_halves_must_be_in_one_gradient_mode(rank):
    with rank.exchange() as ex:
        x = ones(rank).requires_grad_()
        pending = ex.send_dispatch(x, choosing(rank, 0, 2))
        with torch.no_grad(), pytest.raises(ValueError, match="sent with gradients enabled"):
            pending.receive()
        pending.receive().x.sum().backward()
        assert (x.grad == 2).all()


@on_ranks(2, across=False)
def test_the_documented_handler_ends_on_a_rank_that_is_out(rank):
    def loop():
        for _ in range(3):
            try:
                round_trip(ex, ones(rank), choosing(rank, 0, 2))
            except ferry_ep.PeerError as error:
                ex.exclude(error.ranks)

    with rank.exchange(timeout=1) as ex:
        ex.step = 0
        if rank.index == 0:
            loop()
        dist.barrier()
        if rank.index == 1:
            with pytest.raises(ferry_ep.PeerError, match="this rank is excluded"):
                loop()


@on_ranks(2)
def test_the_error_names_the_one_argument_that_differs(rank):
    with rank.exchange() as ex:
        ex.step = 0
        x, ids = ones(rank) * (1 + 7 * rank.index), choosing(rank, 0, 2)
        eight_bits = x.to([torch.float8_e4m3fn, torch.float8_e5m2][rank.index])
        routes = [ex.dispatch(x, ids) for _ in range(2)]
        got = routes[rank.index]
        calls = {
            "route is that of call 1 on rank 0 and that of call 2 on": lambda: ex.combine(got.x, got.route),
            "global_scale is 2688 on rank 0 and 336 on rank 1": lambda: ex.dispatch(
                x, ids, quantize="nvfp4", global_scale=448 * 6 / x.max().float()
            ),
            "the dtype of x is torch.float8_e4m3fn on rank 0 and torch.float8_e5m2": lambda: ex.dispatch(
                eight_bits, ids, capacity=8
            ),
            "the type of x is BF16 on rank 0 and FP16": lambda: ex.dispatch([x, x.half()][rank.index], ids),
            "topk_weights is not given on rank 0 and given": lambda: ex.dispatch(
                x, ids, [None, ids.float()][rank.index]
            ),
            "layout is by rank on rank 0 and by expert": lambda: ex.dispatch(
                x, ids, layout=["rank", "expert"][rank.index]
            ),
            "round_once is false on rank 0 and true": lambda: ex.combine(
                (got := ex.dispatch(x, ids)).x, got.route, round_once=rank.index == 1
            ),
        }
        for cause, call in calls.items():
            with pytest.raises(ferry_ep.Error, match=f"made a different call: {cause}"):
                (call(), ex.synchronize())
            ex.exclude([])


@on_ranks(1)
def test_a_gradient_that_cannot_come_back_is_refused(rank):
    with rank.exchange() as ex:
        x, ids = ones(rank).requires_grad_(), choosing(rank, 0, 2)
        eight_bits, scales = x.to(torch.float8_e4m3fn), ones(rank, hidden=4, dtype=torch.float32)
        for name, rows, options in (
            ("x", x, {"quantize": "fp8"}),
            ("x", (eight_bits, scales), {}),
            ("scales", (eight_bits.detach(), scales.clone().requires_grad_()), {}),
            ("global_scale", x.detach(), {"quantize": "nvfp4", "global_scale": x.float().max()}),
        ):
            with pytest.raises(ValueError, match=rf"{name} needs a gradient.*{name}\.detach\(\)"):
                ex.dispatch(rows, ids, **options)
            with torch.no_grad():
                ex.dispatch(rows, ids, **options)


@pytest.mark.parametrize(
    "options", [{}, {"layout": "rank"}, {"layout": "rank", "capacity": 7, "drop": True}], ids=str
)
@on_ranks(2)
def test_a_repeat_returns_the_true_counts(rank, options):
    def outputs(got):
        return [each for each in (got.counts, got.overflow, got.topk_idx) if each is not None]

    with rank.exchange() as ex:
        got = ex.dispatch(ones(rank), choosing(rank, 0, 2), **options)
        true = [each.clone() for each in outputs(got)]
        for _ in range(2):
            for each in outputs(got):
                each.add_(5)
            got = ex.dispatch(ones(rank), route=got.route)
            torch.testing.assert_close(outputs(got), true)


@pytest.mark.parametrize("provider", ["tcp"])
@on_ranks(2)
def test_the_smallest_exchange_holds_fp32_rows_that_round_once(rank):
    with rank.exchange(8, 7168, 8, 1) as ex:
        x = ones(rank, 3, 7168, torch.float32)
        got = ex.dispatch(x, choosing(rank, *range(8), tokens=3))
        assert torch.equal(ex.combine(got.x, got.route, round_once=True), x * 8)


@ONLY_ON_GPU
@on_ranks(3)
def test_a_replay_on_released_windows_is_an_error(rank):
    with exchange(rank) as ex:
        ex.step = 0
        trip = Trip(rank, ex, capacity=12)
        replay = trip.capture()
        assert torch.equal(replay(), trip.x * 3)
        dist.barrier()
        ex.release()
        assert replay().isnan().all()
        with pytest.raises(ferry_ep.Error, match="replayed while the windows were released"):
            ex.resume()
        assert torch.equal(replay(), trip.x * 3)
        dist.barrier()

        ex.release()
        ex.exclude([2])
        if rank.index != 2:
            assert torch.equal(replay(), trip.x * 2)
        else:
            assert replay().isnan().all()
            with pytest.raises(ferry_ep.Error, match=r"capture it again|is excluded"):
                ex.synchronize()
        dist.barrier()


@on_ranks(2, across=False)
def test_the_environment_sets_the_timeout_unless_the_program_does(rank):
    for text, timeout, is_late in ((" 0.5 ", None, True), ("0.5s", 30, False)):
        with mock.patch.dict(os.environ, FERRY_TIMEOUT=text), exchange(rank, timeout=timeout) as ex:
            time.sleep(1.5 * rank.index)
            if is_late:
                with pytest.raises(ferry_ep.PeerError, match=r"timeout of 0\.5 s"):
                    Trip(rank, ex).check(2)
            else:
                Trip(rank, ex).check(2)
            dist.barrier()
    for text in ("5 min", "0", "soon"):
        with (
            mock.patch.dict(os.environ, FERRY_TIMEOUT=text),
            pytest.raises(ferry_ep.Error, match=f'FERRY_TIMEOUT is "?{text}'),
        ):
            rank.exchange(timeout=None)


@pytest.mark.parametrize("provider", [None, "tcp"])
@on_ranks(4, fresh=True)
def test_the_documented_handler_never_mixes_steps(rank):
    ex, results = exchange(rank, timeout=2), {}
    x, ids = ones(rank, dtype=torch.float32), choosing(rank, 0, 1, -1, -1)

    def moe_step(step):
        got = ex.dispatch(x, ids, capacity=16)
        pending = ex.send_combine(got.x * 10**step, got.route)
        if rank.index == 3 and step == 1:
            rank.wait_for_device()
            os._exit(0)
        return pending.receive()

    ex.step = 0
    for _ in range(10):
        if ex.step == 3:
            break
        try:
            out = moe_step(ex.step)
            ex.synchronize()
            results[ex.step] = out.unique().tolist()
            ex.step += 1
        except ferry_ep.PeerError as error:
            ex.exclude(error.ranks)
    assert results == {0: [2], 1: [20], 2: [200]}


@on_ranks(1)
def test_a_negated_view_keeps_its_sign(rank):
    with rank.exchange() as ex, torch.no_grad():
        x, ids, weights = ones(rank), choosing(rank, 0, -1), torch.ones(4, 2, device=rank.device)
        # The plain call comes first, so that the launch cache knows the form.
        for view, sign in ((lambda tensor: tensor, 1), (torch._neg_view, -1)):
            got = ex.dispatch(view(x), ids, view(weights), capacity=4)
            assert got.x.eq(sign).all()
            assert got.weights.eq(sign).all()
            assert ex.combine(view(got.x), got.route).eq(1).all()
