"""What the deep_ep package's tests share: settings, inputs, and the contract's orders of summation."""

import contextlib
import functools
import gc
import itertools
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
from ferry_ep import _watched
from ferry_ep.backend import Backend
from ranks import on_ranks
from reference import Job, assert_bits, fma


@contextlib.contextmanager
def _settings(rank):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, FERRY_TIMEOUT="20"))
        nodes = {"FERRY_TRANSPORT": f"libfabric:{rank.provider}", "FERRY_RANKS_PER_NODE": str(rank.per_node)}
        stack.enter_context(mock.patch.dict(os.environ, nodes if rank.provider else {}))
        if not rank.on_gpu:
            stack.enter_context(mock.patch.object(torch.cuda, "is_available", return_value=False))
        # A replay raises the failures of all buffers, and one of an earlier test may not be collected yet.
        stack.enter_context(mock.patch.object(_watched, "_WATCHED", weakref.WeakSet()))
        stack.callback(deep_ep.Buffer.set_num_sms, deep_ep.Buffer.num_sms)
        yield


def on_drop_in(size, **options):
    """Like `on_ranks`, with the package set up for the test's device and nodes."""

    def decorate(body):
        @functools.wraps(body)
        def set_up(rank, **arguments):
            with _settings(rank):
                body(rank, **arguments)
            if rank.on_gpu:
                # Or a buffer could be released in the middle of a later capture.
                torch.cuda.synchronize()
                gc.collect()

        return on_ranks(size, **options)(set_up)

    return decorate


def world():
    return dist.group.WORLD


def elastic(**options):
    options = {"num_max_tokens_per_rank": 16, "hidden": 128, "num_gpu_timeout_secs": 20} | options
    return deep_ep.ElasticBuffer(world(), **options)


def layout_of(buffer, ids, experts, **options):
    """The layout as the keywords of dispatch, and its event."""
    *tensors, event = buffer.get_dispatch_layout(ids, experts, **options)
    names = ("num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank")
    return dict(zip(names, tensors, strict=True)), event


def treacherous(shape, seed):
    """Large values that cancel and small ones that they absorb, so that another order gives other bits."""
    random = torch.Generator().manual_seed(seed)
    small = torch.randn(shape, generator=random)
    return (small.sign() * 2**26).where(torch.rand(shape, generator=random) < 0.5, small).bfloat16()


def replayable(rank, queue):
    """A function that gives the results of `queue`: from a CUDA graph, or on CPU by calling it."""
    if not rank.on_gpu:
        return queue
    queue()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = queue()

    def replay():
        graph.replay()
        return results

    return replay


def as_if_capturing(rank):
    """On CPU, makes the calls within take the paths of a capture."""
    return (
        contextlib.nullcontext()
        if rank.on_gpu
        else mock.patch.object(Backend, "capturing", return_value=True)
    )


def refused(calls):
    """Each call must refuse an argument, with the message that is its key."""
    for message, call in calls.items():
        with pytest.raises(AssertionError, match=message):
            call()


def assert_ints(got, want, dtype=torch.int32):
    assert_bits(got, torch.tensor(want, dtype=dtype, device="cpu"))


class Work(Job):
    """A token's ids are distinct, and the first token of each rank selects nothing."""

    def __init__(self, tokens, experts=12, hidden=128, topk=5, dtype=torch.bfloat16, seed=0, **options):
        super().__init__(tokens, experts, hidden, topk, dtype, seed, **options)
        random = torch.Generator().manual_seed(seed)
        for batch in self.batches:
            ids = torch.rand(len(batch.x), experts, generator=random).argsort(1)[:, :topk]
            batch.ids = ids.where(torch.rand(ids.shape, generator=random) < 0.85, -1)
            batch.ids[: len(ids) > 1] = -1
        self.place()

    def of_all(self, field):
        return [getattr(batch, field) for batch in self.batches]

    def outputs(self, rank):
        rows = len(self.origins[rank].source)
        return treacherous((rows, self.hidden), self.seed * 1000 + rank), super().outputs(rank)[1]

    def counts(self, rank, align=1):
        ids = self.ids_and_weights(rank)[0]
        return [
            -(-int((ids == each).sum()) // align) * align for each in range(len(self.local_experts(rank)))
        ]

    def tokens_from(self, rank):
        return [int((ids // self.per_rank == rank).any(1).sum()) for ids in self.of_all("ids")]

    def as_map_and_probs(self, rank):
        batch = self.batches[rank]
        chosen = batch.ids[..., None] == torch.arange(self.experts)
        return chosen.any(1), batch.weights[..., None].where(chosen, 0).sum(1)

    def check_rows(self, rank, rows):
        """`rows` is a tensor or (data, scales). Only the rows of tokens and of padding are compared."""
        defined = self.origins[rank.index].defined
        parts = rows if isinstance(rows, tuple) else (rows,)
        assert len(parts) == (1 if self.batches[0].scales is None else 2)
        for part, field in zip(parts, ("x", "scales"), strict=False):
            want = self.gather(rank.index, self.of_all(field))
            assert (part.shape, part.dtype) == ((*self.rows_shape(rank.index), want.shape[1]), want.dtype)
            bits = torch.uint8 if want.element_size() == 1 else want.dtype
            assert_bits(part.view(bits).cpu().flatten(0, -2)[defined], want.view(bits)[defined])

    def sums(self, rank, order, levels=("rank", "node"), biases=(), weights=None, dtype=torch.bfloat16):
        """Each token's sum, with terms in the `order` of their "rank", "expert" or last "column".

        The terms of each of the `levels` are summed and rounded first.
        """
        ids = self.batches[rank.index].ids
        terms = [[] for _ in ids]
        for holder, origins in enumerate(self.origins):
            y = self.outputs(holder)[0]
            for row in (origins.source == rank.index).nonzero()[:, 0]:
                token, column = origins.token[row], origins.column[row]
                if not self.by_expert:
                    column = (ids[token] // self.per_rank == holder).nonzero().max()
                place = {"rank": holder, "expert": ids[token, column], "column": column}[order]
                factor = torch.ones(1) if weights is None else weights[token, column]
                terms[token].append((holder, int(place), y[row], factor))

        def add(some, start):
            for _, _, row, factor in sorted(some, key=lambda term: term[1]):
                start = fma(factor, row, start)
            return start

        def merge(some, size):
            groups = [list(each) for _, each in itertools.groupby(some, lambda term: term[0] // size)]
            zero, one = torch.zeros(self.hidden), torch.ones(1)
            return [
                (each[0][0], max(term[1] for term in each), add(each, zero).bfloat16(), one)
                for each in groups
            ]

        out = sum((bias.float().cpu() for bias in biases), torch.zeros(len(ids), self.hidden))
        for token, some in enumerate(terms):
            if "rank" in levels:
                some = merge(some, 1)
            if "node" in levels and rank.per_node < rank.size:
                some = merge(some, rank.per_node)
            out[token] = add(some, out[token])
        return out.to(dtype)
