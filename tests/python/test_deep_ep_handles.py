"""Handles that callers take apart, and the fields of theirs that are computed only when read."""

import contextlib
import copy
import gc
import inspect
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
from deep_ep import _calls
from deep_ep._sources import Sources
from dropin import Work, as_if_capturing, assert_ints, elastic, layout_of, on_drop_in, replayable, world
from ferry_ep.backend import Backend, memory_of
from ranks import ONLY_ON_GPU
from reference import assert_bits

MOST = 16
KINDS = ["normal", "low_latency", "plain", "permuted", "compact", "expanded"]


class Kind:
    """One kind of dispatch with no host wait, its combine, and its derived fields."""

    def __init__(self, name):
        self.name = name
        if name in ("normal", "low_latency"):
            self.buffer = deep_ep.Buffer(world(), 1 << 20)
        elif name in ("plain", "permuted"):
            self.buffer = deep_ep.HybridEPBuffer(world(), 128, MOST, 6)
        else:
            self.buffer = elastic()

    def dispatch(self, x, ids):
        """The rows and the handle."""
        buffer, by_ids = self.buffer, {"hidden": x, "topk_idx": ids, "num_of_experts": 12}
        if self.name == "normal":
            got = buffer.dispatch(x, topk_idx=ids, num_worst_tokens=32, **layout_of(buffer, ids, 12)[0])
        elif self.name == "low_latency":
            got = buffer.low_latency_dispatch(x, ids, MOST, 12, use_fp8=False)
        elif self.name == "plain":
            got = buffer.dispatch(**by_ids, num_dispatched_tokens=32)
        elif self.name == "permuted":
            got = buffer.dispatch_with_permute(**by_ids, num_permuted_tokens=160, non_blocking=True)
        else:
            got = buffer.dispatch(
                x, ids, num_experts=12, do_cpu_sync=False, do_expand=self.name == "expanded"
            )
        return got[0], next(each for each in got if isinstance(each, tuple | deep_ep.EPHandle))

    def combine(self, rows, ids, handle):
        if self.name == "low_latency":
            return self.buffer.low_latency_combine(rows, ids, torch.ones_like(ids).float(), handle)[0]
        if self.name == "permuted":
            return self.buffer.combine_with_unpermute(hidden=rows, handle=handle)[0]
        return self.buffer.combine(rows, handle=handle)[0]

    def derived(self, handle):
        if isinstance(handle, deep_ep.EPHandle):
            return [handle.recv_src_metadata]
        return [handle[0]] if self.name == "normal" else [handle[3], handle[4]]


def fields_of(handle):
    if not isinstance(handle, deep_ep.EPHandle):
        return list(handle)
    return [getattr(handle, name) for name in inspect.signature(deep_ep.EPHandle).parameters]


def assemble(like, fields):
    return deep_ep.EPHandle(*fields) if like is deep_ep.EPHandle else tuple(fields)


def with_tensors(change, fields):
    return [change(each) if isinstance(each, torch.Tensor) else each for each in fields]


def offload(tensor):
    """Nothing but the values, the shape and the type goes to the host and back."""
    return tensor.flatten().tolist(), tensor.shape, tensor.dtype, tensor.device


def reload(saved):
    values, shape, dtype, device = saved
    # At an odd offset in a larger tensor, as from a pool.
    return torch.tensor([0, *values], dtype=dtype, device=device)[1:].view(shape)


def through_autograd(fields, pack=torch.Tensor.detach, unpack=lambda each: each):
    """Saves the tensors among them for a backward pass, and returns what that gets."""
    restored = []

    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in fields))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            restored.extend(ctx.saved_tensors)
            return gradient

    # With hooks, as in activation checkpointing, backward gets other Python objects than were saved.
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        Saves.apply(torch.ones((), requires_grad=True)).backward()
    return [old if new is None else new for old, new in zip(fields, restored, strict=True)]


@pytest.mark.parametrize("name", KINDS)
@on_drop_in(2, across=False)
def test_a_handle_survives_being_taken_apart(rank, name):
    kind, (x, ids, _) = Kind(name), Work([9, 16]).arguments(rank)
    rows, handle = kind.dispatch(x, ids)
    want, like = kind.combine(rows, ids, handle), type(handle)
    assert want.any()
    forms = [copy.copy(handle), assemble(like, fields_of(handle))]
    if like is not deep_ep.EPHandle:
        assert all(each.device == rank.device for each in handle[:2])
        assert not any(each is None for each in handle)
        forms += [list(handle), handle[:1] + handle[1:], (handle + (0,))[:-1]]  # noqa: RUF005
    for form in forms:
        assert_bits(kind.combine(rows, ids, form), want)

    gc.disable()  # So that a reference cycle would keep the route.
    try:
        rows, handle = kind.dispatch(x, ids)
        route = handle._route if like is deep_ep.EPHandle else handle.route
        plan, fields = weakref.ref(memory_of(route)[0]), fields_of(handle)
        del handle, route
        assert_bits(kind.combine(rows, ids, assemble(like, fields)), want)
        del fields
        assert plan() is None
    finally:
        gc.enable()

    rows, handle = kind.dispatch(x, ids)
    fields = through_autograd(fields_of(handle))
    del handle
    assert_bits(kind.combine(rows, ids, assemble(like, fields)), want)


@pytest.mark.parametrize("name", KINDS)
@on_drop_in(2, across=False)
def test_copies_of_a_handles_tensors_serve_as_the_handle(rank, name):
    kind, (x, ids, _) = Kind(name), Work([9, 16]).arguments(rank)
    rows, handle = kind.dispatch(x, ids)
    want, like = kind.combine(rows, ids, handle), type(handle)
    clones = with_tensors(torch.clone, fields_of(handle))
    forms = [
        assemble(like, clones),
        like(*clones) if like is deep_ep.EPHandle else like(clones),
        copy.deepcopy(handle),
        assemble(like, through_autograd(fields_of(handle), offload, reload)),
    ]
    for form in forms:  # Only one rank has a copy.
        assert_bits(kind.combine(rows, ids, form if rank.index == 0 else handle), want)

    if name != "low_latency":  # Its numbers keep the route.
        for memory in memory_of(handle._route if like is deep_ep.EPHandle else handle.route):
            memory.fill_(-1)
    del handle
    for form in forms:
        assert_bits(kind.combine(rows, ids, form), want)


@on_drop_in(2)
def test_an_offloaded_handle_serves_a_backward_pass(rank):
    buffer, work = deep_ep.Buffer(world(), explicitly_destroy=True), Work([600, 7], hidden=8, layout="rank")
    x, ids, weights = work.arguments(rank)
    layout = layout_of(buffer, ids, 12)[0]
    handle = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **layout)[4]
    saved = [each.to("cpu", copy=True) for each in handle]
    for each in handle:  # As an offload frees them.
        each.untyped_storage().resize_(0)
    del handle
    for _ in range(2):  # The second time, the buffer that made it is gone.
        copies = tuple(each.to(rank.device) for each in saved)
        work.check_rows(rank, buffer.dispatch(x, copies)[0])
        assert_bits(buffer.combine(work.combine_arguments(rank)[0], copies)[0], work.sums(rank, "rank"))
        buffer.destroy()
        buffer = deep_ep.Buffer(world(), explicitly_destroy=True)


@pytest.mark.parametrize("name", KINDS)
@on_drop_in(2, across=False)
def test_a_handle_can_be_copied_in_a_graph(rank, name):
    kind, (x, ids, _) = Kind(name), Work([9, 16], topk=2).arguments(rank)

    def queue(change):
        rows, handle = kind.dispatch(x, ids)
        return kind.combine(rows, ids, assemble(type(handle), with_tensors(change, fields_of(handle))))

    replay = replayable(rank, lambda: queue(torch.clone))
    for seed in (1, 2):
        ids.copy_(Work([9, 16], topk=2, seed=seed).arguments(rank)[1])
        want = queue(lambda each: each).cpu()
        with as_if_capturing(rank):
            assert_bits(replay(), want)


@pytest.mark.parametrize("name", KINDS)
@on_drop_in(2, across=False)
def test_a_pickled_handle_serves_eager_calls_and_a_graph(rank, name):
    kind, (x, ids, _) = Kind(name), Work([9, 16]).arguments(rank)
    rows, handle = kind.dispatch(x, ids)
    want, copied = kind.combine(rows, ids, handle).cpu(), pickle.loads(pickle.dumps(handle))
    del handle
    assert_bits(kind.combine(rows, ids, copied), want)
    with as_if_capturing(rank):
        assert_bits(replayable(rank, lambda: kind.combine(rows, ids, copied))(), want)


@pytest.mark.parametrize("name", [each for each in KINDS if each != "low_latency"])
@on_drop_in(2, across=False)
def test_a_graph_can_copy_a_copy_from_before_its_capture(rank, name):
    kind, cases = Kind(name), []
    for tokens in ([9, 16], [10, 16], [9, 16]):
        x, ids, _ = Work(tokens, seed=len(cases)).arguments(rank)
        rows, handle = kind.dispatch(x, ids)
        cases.append((rows, ids, copy.deepcopy(handle), kind.combine(rows, ids, handle).cpu()))
    del handle
    # On CPU, this stands for a clone that holds nothing before the first replay.
    unwritten = mock.patch("ferry_ep._route_copies._read", return_value=[0] * 64)
    with as_if_capturing(rank), contextlib.nullcontext() if rank.on_gpu else unwritten:
        for *arguments, copied, want in cases:
            assert_bits(replayable(rank, lambda: kind.combine(*arguments, copy.deepcopy(copied)))(), want)  # noqa: B023


@on_drop_in(2)
def test_a_low_latency_copy_goes_by_its_tensors(rank):
    buffer, (x, ids, weights) = deep_ep.Buffer(world(), 1 << 20), Work([9, 16]).arguments(rank)
    other = buffer.low_latency_dispatch(x, ids.flip(0), MOST, 12)[2]
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, 12, use_fp8=False)
    rows *= torch.arange(1, 7, device=rank.device)[:, None, None]
    ids = ids.where(ids % 3 != 0, -1)
    want = buffer.low_latency_combine(rows, ids, weights, handle)[0].cpu()
    for numbers in ((MOST, 128, 12), other[2:]):
        copied = handle[0].clone(), handle[1].clone(), *numbers
        assert_bits(buffer.low_latency_combine(rows, ids, weights, copied)[0], want)
        buffer.get_next_low_latency_combine_buffer(copied).copy_(rows)
        options = {"zero_copy": True, "return_recv_hook": True}
        out, _, hook = buffer.low_latency_combine(torch.empty_like(rows), ids, weights, copied, **options)
        hook()
        assert_bits(out, want)
    ids[0, 0] = 0  # The dispatch sent this token nowhere.
    assert buffer.low_latency_combine(rows, ids, weights, copied)[0][0].isnan().all()


@pytest.mark.parametrize("name", KINDS)
@on_drop_in(2, across=False)
def test_a_handle_serves_a_later_buffer(rank, name):
    kind, later, (x, ids, _) = Kind(name), Kind(name), Work([9, 7]).arguments(rank)
    own_rows, own_handle = later.dispatch(x, ids)
    want = later.combine(own_rows, ids, own_handle)
    rows, handle = kind.dispatch(x, ids)
    del kind
    assert_bits(later.combine(rows, ids, handle), want)


@on_drop_in(1)
def test_fields_that_make_no_handle_are_refused(rank):
    kind, (x, ids, _) = Kind("normal"), Work([9]).arguments(rank)
    (rows, first), (_, second) = kind.dispatch(x, ids), kind.dispatch(x, ids)
    for message, handle in {
        "several dispatches": first[:3] + second[3:],
        "has 5 fields; pass all 6": first[:5],
        "is a dict": {},
        "is from Buffer.low_latency_dispatch": tuple(kind.buffer.low_latency_dispatch(x, ids, MOST, 12)[2]),
    }.items():
        with pytest.raises(AssertionError, match=message):
            kind.combine(rows, ids, handle)

    private = first[2].clone()
    for message, copied in {
        "is not from a dispatch": private[:-2],
        "move it back": private.to("meta"),
    }.items():
        with pytest.raises(AssertionError, match=message):
            kind.combine(rows, ids, (None, None, copied, None, None, None))

    kind = Kind("low_latency")
    rows, first = kind.dispatch(x, ids)
    for message, handle in {
        r"handle\[0\] has shape": (first[0].clone(), first[1].clone(), MOST + 1, 128, 12),
        "only the tensors replaced": (first[0].clone(), first[1].clone(), MOST, 128),
    }.items():
        with pytest.raises(AssertionError, match=message):
            kind.combine(rows, ids, handle)

    kind = Kind("compact")
    rows, handle = kind.dispatch(x, ids)
    with pytest.raises(AssertionError, match="dst_buffer_slot_idx is not from a dispatch"):
        kind.combine(rows, ids, deep_ep.EPHandle(*with_tensors(torch.zeros_like, fields_of(handle))))


def replayable_in_place(rank, queue):
    """Like `replayable`, but on CPU too a replay changes the first call's outputs and returns no new ones."""
    if rank.on_gpu:
        return replayable(rank, queue)
    dispatch = _calls.dispatch

    def outputs_of_queue():
        outputs = []

        def recording(*arguments, **keywords):
            got = dispatch(*arguments, **keywords)
            outputs.extend(each for each in _calls.tensors_of(got[0]) if each is not None)
            return got

        with (
            mock.patch.object(_calls, "dispatch", recording),
            mock.patch.object(Backend, "capturing", return_value=True),
        ):
            return outputs, queue()

    kept, results = outputs_of_queue()

    def replay():
        for old, new in zip(kept, outputs_of_queue()[0], strict=True):
            old.copy_(new)
        return results

    return replay


@pytest.mark.parametrize("name", ["normal", "plain", "permuted", "compact", "expanded"])
@on_drop_in(2, across=False)
def test_derived_fields_follow_a_replay(rank, name):
    kind, (x, ids, _) = Kind(name), Work([9, 16], topk=2).arguments(rank)
    replay = replayable_in_place(rank, lambda: kind.dispatch(x, ids)[1])
    handle = replay()
    with torch.inference_mode():
        fields = kind.derived(handle)
    views, copies = [each[:1].detach().view(-1) for each in fields], [each.clone() for each in fields]
    firsts = [each.tolist() for each in fields]
    for seed in range(1, 4):
        ids.copy_(Work([9, 16], topk=2, seed=seed).arguments(rank)[1])
        ids[: 2 * seed] = -1
        wants = kind.derived(kind.dispatch(x, ids)[1])
        assert all(type(each) is torch.Tensor for each in wants)
        replay()
        # Each way comes first in one turn, since any read brings the others up to date.
        for index, want in enumerate(wants):
            if seed == 1:
                assert torch.equal(want, other=fields[index])
            elif seed == 2:
                assert views[index].tolist() == want[:1].view(-1).tolist()
            else:
                fetched = kind.derived(handle)[index]
                with torch._C.DisableTorchFunctionSubclass():  # As a C++ extension reads it.
                    assert torch.equal(fetched, want)
    assert [each.tolist() for each in copies] == firsts != [each.tolist() for each in fields]


class CpuGraph:
    """The two methods of a CUDA graph that the package wraps."""

    def capture_end(self):
        pass

    def replay(self):
        return self.run()


@pytest.mark.parametrize("name", ["normal", "plain", "permuted", "compact", "expanded"])
@on_drop_in(2, across=False)
def test_a_field_that_an_extension_keeps_follows_a_replay(rank, name):
    kind, (x, ids, _) = Kind(name), Work([9, 16], topk=2).arguments(rank)
    with mock.patch.object(torch.cuda, "CUDAGraph", torch.cuda.CUDAGraph if rank.on_gpu else CpuGraph):
        replay = replayable_in_place(rank, lambda: kind.dispatch(x, ids)[1])
        if not rank.on_gpu:
            graph = CpuGraph()
            graph.capture_end()
            graph.run, replay = replay, graph.replay
        fields = kind.derived(replay())
        firsts = [each.tolist() for each in fields]
        ids[:4] = -1
        wants = [each.tolist() for each in kind.derived(kind.dispatch(x, ids)[1])]
        replay()
    with torch._C.DisableTorchFunctionSubclass():  # As a C++ extension reads them.
        assert [each.tolist() for each in fields] == wants != firsts


@ONLY_ON_GPU
@pytest.mark.parametrize("name", ["normal", "plain", "permuted", "compact", "expanded"])
@on_drop_in(2, across=False)
def test_derived_fields_can_be_read_in_a_graph(rank, name):
    kind, (x, ids, _) = Kind(name), Work([9, 16], topk=2).arguments(rank)
    replay = replayable(rank, lambda: [each.clone() for each in kind.derived(kind.dispatch(x, ids)[1])])
    for seed in (1, 2):
        ids.copy_(Work([9, 16], topk=2, seed=seed).arguments(rank)[1])
        for got, want in zip(replay(), kind.derived(kind.dispatch(x, ids)[1]), strict=True):
            assert_bits(got, want.cpu())


@contextlib.contextmanager
def operators():
    """The names of the torch operators that run within."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    with Recorder():
        yield names


@on_drop_in(1)
def test_derived_fields_cost_nothing_until_they_are_read(rank):
    kind, (x, ids, _) = Kind("permuted"), Work([9]).arguments(rank)
    with operators() as unread:
        rows, handle = kind.dispatch(x, ids)
        kind.combine(rows, ids, handle)
        assert_ints(handle[-1], [0])
    with operators() as read:
        kind.derived(handle)
    assert {"sort", "sum"} <= set(read) - set(unread)
    assert "_local_scalar_dense" not in read  # Which would wait for the device.


@pytest.mark.parametrize("rows", [0, 1, 40])
def test_tables_of_sources_bear_junk(rows):
    """Outputs hold junk until a graph's first replay, and on a GPU an index out of range is fatal."""
    random = torch.Generator().manual_seed(rows)
    for most in (5, 2**31 - 1):
        junk = [torch.randint(-most, most, (size,), generator=random).int() for size in (2, rows, 12, rows)]
        assert Sources(*junk).chosen_experts(7, 3).shape == (7, 3)
        assert (
            Sources(*junk).metadata(7, 2, 4).shape == Sources(*junk[:2], None, None).metadata(7, 2, 4).shape
        )
