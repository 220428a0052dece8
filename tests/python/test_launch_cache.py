"""Calls whose arguments have the form of an earlier call's, and what those cost the host."""

import copy
import gc
import sys
import weakref
from unittest import mock

import pytest
import torch

from deep_ep._arguments import ArgumentError
from dropin import on_drop_in
from ferry_ep import _checks
from ranks import on_ranks
from reference import Job, assert_bits
from test_deep_ep_low_latency import MOST, decode, low_latency_buffer

PLACEMENTS = [
    {},
    {"layout": "rank", "capacity": 20},
    {"capacity": 40, "align": 4},
    {"layout": "masked", "capacity": 24, "quantize": "fp8", "scale_layout": "column"},
    {"layout": "masked", "capacity": 22, "quantize": "fp8", "scale_layout": "column"},  # Padded scales.
]


def python_calls(steps):
    """How many Python functions each step of a generator enters."""
    counts = []

    def count(frame, event, _):
        counts[-1] += event == "call" and frame.f_code is not steps.gi_code

    for _ in range(4):
        counts.append(0)
        sys.setprofile(count)
        try:
            next(steps)
        finally:
            sys.setprofile(None)
    return counts


def assert_within(make_steps, limits):
    # The first round checks the arguments, and any one round may have to make a batch of handles or events.
    rounds = [python_calls(make_steps()) for _ in range(4)]
    fewest = [min(counts) for counts in zip(*rounds, strict=True)]
    assert all(count <= limit for count, limit in zip(fewest, limits, strict=True)), rounds


@on_ranks(2)
def test_known_forms_skip_the_checks_and_give_the_same_results(rank):
    with rank.exchange() as ex:
        for seed in range(3):
            for options in PLACEMENTS:
                job = Job([7, 3], seed=seed, **options)
                x, ids, weights = job.arguments(rank)
                with mock.patch.object(_checks, "tensor", wraps=_checks.tensor) as checks:
                    got = ex.dispatch(x, ids, weights, **options)
                    halves = ex.send_dispatch(x, ids, weights, **options).receive()
                assert checks.called == (seed == 0)
                formats = {name: options[name] for name in ("quantize", "scale_layout") if name in options}
                for each in (got, halves, ex.dispatch(x, None, weights, route=got.route, **formats)):
                    job.check_dispatch(rank, each)
                y, factors = job.combine_arguments(rank)
                want = job.combined(rank, weighted=True)
                assert_bits(ex.combine(y, got.route, factors), want)
                assert_bits(ex.send_combine(y, halves.route, factors).receive(), want)


@on_ranks(1)
def test_a_known_form_excuses_no_other(rank):
    x, ids, weights = Job([4]).arguments(rank)
    with rank.exchange() as ex:
        options = {"capacity": 8, "drop": True, "quantize": "fp8"}
        got = ex.dispatch(x, ids, weights, **options)
        for change, message in (({"drop": 1}, "drop is 1"), ({"capacity": 8.0}, "capacity is 8.0")):
            with pytest.raises(ValueError, match=message):
                ex.dispatch(x, ids, weights, **options | change)
        with pytest.raises(ValueError, match="x needs a gradient"):
            ex.dispatch(x.clone().requires_grad_(), ids, weights, **options)
        y = x.new_zeros(8, 512)
        ex.combine(y, got.route)
        with pytest.raises(ValueError, match="y has shape"):
            ex.combine(y, ex.dispatch(x, ids, capacity=12).route)
    with pytest.raises(RuntimeError, match="the exchange is closed"):
        ex.combine(y, got.route)


class Tagged(torch.Tensor):
    pass


@on_ranks(1)
def test_a_known_form_allocates_as_torch_would(rank):
    x, ids, _ = Job([4]).arguments(rank)
    with rank.exchange() as ex, torch.no_grad():
        for _ in range(2):
            got = ex.dispatch(x.as_subclass(Tagged), ids, capacity=12)
            assert type(got.x) is type(ex.combine(got.x, got.route)) is Tagged
            assert type(ex.dispatch(x, ids, capacity=12).x) is torch.Tensor
        torch.use_deterministic_algorithms(True)
        try:
            assert ex.dispatch(x, ids, capacity=12).x[8:].isnan().all()
        finally:
            torch.use_deterministic_algorithms(False)


@on_ranks(1)
def test_a_lazily_negated_view_is_another_form(rank):
    x, ids, _ = Job([4]).arguments(rank)
    with rank.exchange() as ex:
        want = -ex.dispatch(x, ids).x
        assert torch.equal(ex.dispatch(torch._neg_view(x), ids).x, want)


@on_ranks(1)
def test_an_exchange_that_is_dropped_between_the_halves_is_freed(rank):
    ex = rank.exchange()
    x, ids, _ = Job([4]).arguments(rank)
    ex.send_dispatch(x, ids, capacity=8)
    backend, rows = weakref.ref(ex.backend), weakref.ref(x)
    del x
    assert rows() is not None
    del ex
    gc.collect()
    assert (backend(), rows()) == (None, None)


@on_ranks(1)
def test_the_copy_of_a_received_call_receives_no_later_one(rank):
    x, ids, _ = Job([4]).arguments(rank)
    with torch.no_grad(), rank.exchange() as ex:
        got = ex.dispatch(x, ids, capacity=12)
        first = ex.send_combine(got.x, got.route)
        twin, want = copy.copy(first), first.receive()
        second = ex.send_combine(got.x, got.route)
        for call in first, twin:
            for mode in torch.no_grad, torch.enable_grad:
                with mode(), pytest.raises(ValueError, match="received already"):
                    call.receive()
        assert_bits(second.receive(), want)


@on_drop_in(1)
def test_each_call_through_the_drop_in_has_its_own_results_and_a_strict_hook(rank):
    buffer, work = low_latency_buffer(rank), decode([4])
    x, ids, _ = work.arguments(rank)
    results = []
    for _ in range(20):  # They outlast a batch of handles and events.
        *_, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, MOST, work.experts, return_recv_hook=True
        )
        with pytest.raises(TypeError):
            hook(1)
        assert hook() is None
        assert handle[2:] == (MOST, x.shape[1], work.experts)
        assert event.event is None
        results += handle, handle.route, event
    assert len(set(map(id, results))) == 60
    with pytest.raises(ArgumentError, match="this hook has run already"):
        hook()


@on_ranks(1)
def test_a_decode_step_enters_few_python_functions(rank):
    x, ids, weights = Job([4]).arguments(rank)
    y = x.new_zeros(4, 8, 512)

    def steps():
        sent = ex.send_dispatch(x, ids, weights, layout="masked", capacity=8, quantize="fp8")
        yield
        got = sent.receive()
        yield
        sent = ex.send_combine(y, got.route, got.weights)
        yield
        sent.receive()
        yield

    with torch.inference_mode(), rank.exchange() as ex:
        assert_within(steps, [4, 2, 4, 2])


@on_drop_in(1)
def test_so_does_one_through_the_drop_in(rank):
    buffer, work = low_latency_buffer(rank), decode([4])
    (x, ids, weights), y = work.arguments(rank), work.combine_arguments(rank)[0]

    def steps():
        *_, handle, _, hook = buffer.low_latency_dispatch(x, ids, MOST, work.experts, return_recv_hook=True)
        yield
        hook()
        yield
        hook = buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=True)[2]
        yield
        hook()
        yield

    assert_within(steps, [1, 0, 1, 0])
