"""Calls in CUDA graphs."""

import gc
import weakref

import pytest
import torch

import ferry_ep
from ranks import ONLY_ON_GPU, on_ranks
from reference import Job, assert_bits


class Graph:
    """A round trip on fixed buffers. CPU ranks have no graphs, so they repeat the calls."""

    def __init__(self, rank, ex, tokens, split, rank_partials=False, **options):
        self.rank, self.ex, self.split, self.rank_partials = rank, ex, split, rank_partials
        self.job = lambda seed: Job(tokens, 6, seed=seed, **options)
        self.options = options
        self.inputs = self.inputs_of(self.job(0))
        if rank.on_gpu:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.queue()

    def inputs_of(self, job):
        return [*job.arguments(self.rank), *job.combine_arguments(self.rank)]

    def queue(self):
        ex, (*tokens, y, factors) = self.ex, self.inputs
        if self.split:
            self.got = ex.send_dispatch(*tokens, **self.options).receive()
            self.out = ex.send_combine(y, self.got.route, factors, rank_partials=self.rank_partials).receive()
        else:
            self.got = ex.dispatch(*tokens, **self.options)
            self.out = ex.combine(y, self.got.route, factors, rank_partials=self.rank_partials)

    def check_replay(self, seed):
        job = self.job(seed)
        for tensor, new in zip(self.inputs, self.inputs_of(job), strict=True):
            tensor.copy_(new)
        if self.rank.on_gpu:
            self.graph.replay()
        else:
            self.queue()
        job.check_dispatch(self.rank, self.got)
        assert_bits(self.out, job.combined(self.rank, weighted=True))


@on_ranks(3)
def test_graphs_of_several_sizes_replay_in_any_order(rank):
    with torch.no_grad(), rank.exchange(6) as ex:
        for split in (False, True):
            masked = {"layout": "masked", "quantize": "fp8", "scale_layout": "column"}
            graphs = {
                tokens: Graph(rank, ex, [tokens] * 3, split, tokens == 4, capacity=3 * tokens, **masked)
                for tokens in (1, 2, 4, 8)
            }
            for seed, tokens in enumerate((8, 1, 4, 1, 1, 2, 8)):
                graphs[tokens].check_replay(seed)
                # An odd number of calls too, so that a replay meets each slot.
                eager = Job([seed, 40, 3], 6, seed=seed, **({"capacity": 64} if seed % 2 else {}))
                if seed % 3 == 0:
                    eager.round_trip(rank, ex)
                elif seed % 3 == 1:
                    eager.check_dispatch(rank, ex.dispatch(*eager.arguments(rank), **eager.options))


@on_ranks(2)
def test_a_graph_meets_another_rank_s_other_graph_or_eager_call(rank):
    with torch.no_grad(), rank.exchange(6) as ex:
        graphs = [Graph(rank, ex, [4, 4], False, False, capacity=24) for _ in range(2)]
        graphs[rank.index].check_replay(1)
        if rank.index == 0:
            graphs[0].check_replay(2)
        else:
            job = graphs[0].job(2)
            for tensor, new in zip(graphs[0].inputs, graphs[0].inputs_of(job), strict=True):
                tensor.copy_(new)
            graphs[0].queue()
            assert_bits(graphs[0].out, job.combined(rank, weighted=True))


@on_ranks(3)
def test_batches_of_several_rounds_replay(rank):
    with torch.no_grad(), rank.exchange(6) as ex:
        graphs = [
            Graph(rank, ex, [64, 64, 64], split=False, capacity=256),
            Graph(rank, ex, [64, 400, 0], split=True, layout="rank", capacity=464),
        ]
        for seed in range(4):
            graphs[seed % 2].check_replay(seed)
        assert ex.stats()["host_waits"] == 0


@pytest.mark.parametrize("overlap", ["on", "off"])
@on_ranks(3, across=False)
def test_calls_with_local_passes_replay(rank, overlap):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRY_LOCAL_PASS", "on")
        patch.setenv("FERRY_OVERLAP_PASSES", overlap)
        ex = rank.exchange(6)
    with torch.no_grad(), ex:
        # The small batch and the idle rank have no passes of their own.
        graph = Graph(rank, ex, [700, 4, 0], split=False, capacity=1408)
        for seed in range(3):
            graph.check_replay(seed)
            Job([30, 600, 500], 6, seed=seed).round_trip(rank, ex)
        assert ex.stats()["local_pass_ns"] > 0


@ONLY_ON_GPU
@pytest.mark.parametrize("direct_bytes", [4096, 8192])
@on_ranks(1)
def test_a_replay_leaves_later_window_tensors_alone(rank, direct_bytes):
    with rank.exchange(direct_bytes=direct_bytes) as ex:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ex.empty(1024, torch.float32).fill_(1)
        later = ex.empty(1024, torch.float32).fill_(2)
        graph.replay()
        assert later.tolist() == [2] * 1024


@ONLY_ON_GPU
@on_ranks(2)
def test_what_cannot_be_captured_fails_at_once(rank):
    job = Job([4, 4], capacity=16)
    x, ids, weights = job.arguments(rank)
    with rank.exchange() as ex:
        outside = ex.send_dispatch(x, ids, weights, capacity=16)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.clone()
            for call in (ex.dispatch, ex.send_dispatch):
                with pytest.raises(ValueError, match="pass capacity or a route"):
                    call(x, ids)
            with pytest.raises(ValueError, match="capture"):
                outside.receive()
            with pytest.raises(ferry_ep.Error, match="construct it before the capture"):
                rank.exchange()
        job.check_dispatch(rank, outside.receive())
        job.round_trip(rank, ex)


@ONLY_ON_GPU
@pytest.mark.parametrize("closed", [False, True])
@on_ranks(1)
def test_an_exchange_may_be_collected_during_a_capture(rank, closed):
    job, ex = Job([4]), rank.exchange()
    job.round_trip(rank, ex)
    if closed:
        ex.close()
    ones, gone = torch.ones(4, device=rank.device), weakref.ref(ex)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del ex
        gc.collect()
        assert gone() is None
        twos = ones + ones
    graph.replay()
    assert twos.tolist() == [2] * 4
