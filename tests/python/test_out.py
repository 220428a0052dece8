"""The argument `out`."""

import pytest
import torch

from ranks import on_ranks
from reference import Job, assert_bits


def blank_like(tensor):
    out = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    out.untyped_storage().fill_(0xFF)
    return out


@on_ranks(2)
def test_results_lie_in_out(rank):
    for layout in ("rank", "expert", "masked"):
        job = Job([8, 5], layout=layout, capacity=64)
        arguments, (y, _) = job.arguments(rank), job.combine_arguments(rank)
        with rank.exchange() as ex:
            want = ex.dispatch(*arguments, **job.options)
            # The later calls of a form take the launch cache, with other addresses.
            for split in (False, False, True, True):
                rows, again = blank_like(want.x), blank_like(want.x)
                if split:
                    got = ex.send_dispatch(*arguments, **job.options, out=rows).receive()
                    repeated = ex.send_dispatch(arguments[0], route=got.route, out=again).receive()
                else:
                    got = ex.dispatch(*arguments, **job.options, out=rows)
                    repeated = ex.dispatch(arguments[0], route=got.route, out=again)
                tokens = blank_like(arguments[0])
                sent = (ex.send_combine if split else ex.combine)(y, got.route, out=tokens)
                combined = sent.receive() if split else sent
                assert [each.data_ptr() for each in (got.x, repeated.x, combined)] == [
                    each.data_ptr() for each in (rows, again, tokens)
                ]
                assert_bits(rows, want.x)
                assert_bits(again, want.x)
                assert_bits(tokens, job.combined(rank, weighted=False))
            assert ex.dispatch(*arguments, **job.options).x.data_ptr() != rows.data_ptr()


@on_ranks(2)
def test_scales_lie_in_out(rank):
    job = Job([8, 5], layout="expert", capacity=64)
    with rank.exchange() as ex:
        for scale_layout in ("row", "column"):
            options = job.options | {"quantize": "fp8", "scale_layout": scale_layout}
            want = ex.dispatch(*job.arguments(rank), **options)
            for _ in range(2):
                out = blank_like(want.x), blank_like(want.scales)
                ex.dispatch(*job.arguments(rank), **options, out=out)
                assert_bits(out[0], want.x)
                assert_bits(out[1], want.scales)


@on_ranks(2)
def test_bad_out_is_refused_and_loses_nothing(rank):
    job = Job([8, 8], layout="rank", capacity=16)
    x, *routing = job.arguments(rank)
    y, _ = job.combine_arguments(rank)
    flat = y.new_zeros(y.numel() + 1)
    holds_x = y.clone()
    codes = torch.empty(y.shape, dtype=torch.float8_e4m3fn, device=y.device)

    def within(out, tensor):
        """A copy of `tensor` in the last bytes of `out`."""
        return out.view(-1).view(tensor.dtype)[-tensor.numel() :].view_as(tensor).copy_(tensor)

    with rank.exchange() as ex:
        route = ex.dispatch(x, *routing, **job.options, out=torch.empty_like(y)).route
        for rows, options, message in [
            (x, {"capacity": None, "out": y}, "pass capacity or route"),
            (x, {"out": y[1:]}, "out has shape"),
            (x, {"out": y.float()}, "out has dtype"),
            (x, {"out": y.t().contiguous().t()}, "out has strides"),
            (x, {"out": (y, y)}, "out has 2 parts"),
            (x, {"out": y, "quantize": "fp8"}, r"pass \(data, scales\)"),
            (x, {"out": flat[1:].view_as(y)}, "multiple of 16 bytes"),
            (holds_x[8:], {"out": holds_x}, "out overlaps x"),
            (x.clone().requires_grad_(), {"out": y}, "needs a gradient"),
        ]:
            with pytest.raises(ValueError, match=message):
                ex.dispatch(rows, *routing, **job.options | options)
        for index, name in enumerate(["topk_idx", "topk_weights"]):
            moved = [within(holds_x, each) if i == index else each for i, each in enumerate(routing)]
            with pytest.raises(ValueError, match=f"out overlaps {name}"):
                ex.dispatch(x, *moved, **job.options, out=holds_x)
        scales = torch.empty(len(y), y.shape[1] // 128, device=y.device)
        for out, message in [
            ((codes, within(codes, scales)), "the output's scales"),
            ((codes, within(holds_x, scales)), "x"),
        ]:
            with pytest.raises(ValueError, match=f"out overlaps {message}"):
                ex.dispatch(holds_x[8:], route=route, quantize="fp8", out=out)
        with pytest.raises(ValueError, match="out overlaps weights"):
            ex.combine(y, route, within(holds_x[:8], torch.ones(len(y))), out=holds_x[:8])
        with pytest.raises(ValueError, match="out overlaps y"):
            ex.combine(y, route, out=y[4:12])
        assert_bits(ex.combine(y, route), job.combined(rank, weighted=False))


@on_ranks(2)
def test_autograd_sees_the_write_and_compile_copies(rank):
    job = Job([8, 8], layout="rank", capacity=16)
    x, *routing = job.arguments(rank)
    y, _ = job.combine_arguments(rank)
    with rank.exchange() as ex:
        want = ex.dispatch(x, *routing, **job.options)
        saved = torch.ones_like(x)
        loss = (saved * x.clone().requires_grad_()).sum()
        ex.combine(y, want.route, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

        @torch.compile(fullgraph=True, backend="aot_eager")
        def trip(rows, tokens):
            ex.combine(y, ex.dispatch(x, *routing, **job.options, out=rows).route, out=tokens)

        rows, tokens = blank_like(y), blank_like(x)
        trip(rows, tokens)
        assert_bits(rows, want.x)
        assert_bits(tokens, job.combined(rank, weighted=False))
