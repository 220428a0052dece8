"""`with ex.pool():`. On CPU ranks it changes nothing, so most of these tests need a GPU."""

import contextlib
import gc
import threading

import pytest
import torch

import ferry_ep
import ferry_ep.nn
from ranks import ONLY_ON_GPU, on_ranks

MIB = 1 << 20


def hidden(rank):
    return 2048 if rank.on_gpu else 64


def new(rank, mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=rank.device)


def pooled(rank, ex, mebibytes):
    with ex.pool():
        return new(rank, mebibytes)


def overlap(a, b):
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def batch(rank, seed):
    """More than 1 MiB of rows for each rank on a GPU. Small integers make every sum exact."""
    generator, tokens = torch.Generator().manual_seed(10 * seed + rank.index), 600 if rank.on_gpu else 24
    x = torch.randint(-8, 8, (tokens, hidden(rank)), generator=generator).bfloat16()
    ids = torch.rand(tokens, 4, generator=generator).topk(2).indices
    return x.to(rank.device), ids.to(rank.device)


def doubling(rank):
    return 2 * torch.eye(hidden(rank), dtype=torch.bfloat16, device=rank.device)


@pytest.mark.parametrize("direct_bytes", [0, MIB, 20 * MIB])
@on_ranks(2, across=False)
def test_a_gemm_within_the_pool_is_combined(rank, direct_bytes):
    matrix = doubling(rank)
    with rank.exchange(hidden=hidden(rank), direct_bytes=direct_bytes) as ex:
        for seed in range(3):
            x, ids = batch(rank, seed)
            got = ex.dispatch(x, ids)
            with ex.pool():
                y = got.x @ matrix
            assert ex.backend.in_pool(y) == (rank.on_gpu and direct_bytes > MIB)
            out = ex.send_combine(y, got.route).receive() if seed == 1 else ex.combine(y, got.route)
            y.fill_(torch.nan)
            del y
            assert torch.equal(out, 4 * x)
    with pytest.raises(ferry_ep.Error, match="closed"):
        ex.pool()


@on_ranks(2, across=False)
def test_the_backward_pass_keeps_nothing_in_the_pool(rank):
    x, ids = batch(rank, 0)
    x = x.float()
    weights = torch.ones(ids.shape, device=rank.device, requires_grad=True)
    with rank.exchange(hidden=hidden(rank), direct_bytes=4 * x.nbytes) as ex:
        got, total = ex.dispatch(x, ids, weights), 0
        for factor in (1, 2):
            # Each takes the whole pool.
            y = ex.empty(x.numel() * 4, x.dtype)[: got.x.numel()].view_as(got.x).copy_(factor * got.x)
            total = total + ex.combine(y, got.route, got.weights).sum()
            del y
        total.backward()
    assert torch.equal(weights.grad, 3 * x.sum(1, keepdim=True).expand(-1, 2))


class Results(torch.overrides.TorchFunctionMode):
    def __init__(self, results):
        super().__init__()
        self.results = results

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.results.append(function(*arguments, **options or {}))
        return self.results[-1]


@pytest.mark.parametrize("kind", ["grouped", "apart", "masked", "balanced"])
@on_ranks(2, across=False)
def test_a_layer_makes_only_the_rows_of_its_combine_in_the_pool(rank, kind):
    dtype = torch.float32 if kind == "apart" else torch.bfloat16
    with rank.exchange(hidden=64, spare_experts=int(kind == "balanced")) as ex:
        sizes, made, combined, combine = [], [], [], ex.combine
        ex.backend.pool = lambda size: sizes.append(size) or Results(made)
        ex.combine = lambda y, *arguments: combined.append(y) or combine(y, *arguments)
        layer = ferry_ep.nn.Experts(ex, 32, dtype)
        # With balancing the second rank gets a replica, and the first has none.
        ids = torch.tensor([[0, 1]] * 15 + [[0, 2]], device=rank.device)
        x = torch.ones(16, 64, dtype=dtype, device=rank.device)
        with ferry_ep.nn.fixed_capacity(layer, 32) if kind == "masked" else contextlib.nullcontext():
            layer(x, ids, torch.ones_like(ids))
    (y,) = combined
    assert ([each.data_ptr() for each in made], sizes) == ([y.data_ptr()], [y.nbytes])


@pytest.mark.parametrize("kind", ["grouped", "apart", "masked", "balanced", "one pool"])
@on_ranks(2, across=False)
def test_a_layer_makes_the_gradient_of_its_rows_in_the_pool(rank, kind):
    dtype = torch.float32 if kind == "apart" else torch.bfloat16
    ids = torch.tensor([[0, 1]] * 15 + [[0, 2]], device=rank.device)

    def backward_pass(direct_bytes):
        with rank.exchange(hidden=64, spare_experts=int(kind == "balanced"), direct_bytes=direct_bytes) as ex:
            torch.manual_seed(0)
            layer = ferry_ep.nn.Experts(ex, 32, dtype)
            x, upstream = torch.randn(2, 16, 64, dtype=dtype, device=rank.device)
            weights = torch.rand(ids.shape, device=rank.device, requires_grad=True)
            with ferry_ep.nn.fixed_capacity(layer, 32) if kind == "masked" else contextlib.nullcontext():
                out = layer(x.requires_grad_(), ids, weights)
            made, calls, combine = [], [], ex.backend.combine
            ex.backend.pool = lambda size: Results(made)
            ex.backend.combine = lambda call: calls.append(call) or combine(call)
            gradients = torch.autograd.grad(out, [x, weights, *layer.parameters()], upstream)
        # Only rows without scalars are read in place.
        alone = [call.y.data_ptr() for call in calls if call.scalars is None]
        return gradients, [each.data_ptr() in alone for each in made]

    want, _ = backward_pass(0)
    got, combined_in_place = backward_pass(MIB * rank.index if kind == "one pool" else MIB)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert combined_in_place == ([] if kind == "one pool" else [True])


@on_ranks(2, across=False)
def test_the_ranks_must_agree_on_a_direct_gradient(rank):
    with rank.exchange(hidden=hidden(rank)) as ex:  # noqa: SIM117
        with pytest.raises(ferry_ep.Error, match="direct_gradient is not given on rank 0 and True on rank 1"):  # noqa: PT012
            ex.dispatch(*batch(rank, 0), direct_gradient=rank.index == 1)
            ex.synchronize()


@on_ranks(1)
def test_the_pool_is_no_graph_break(rank):
    with rank.exchange(direct_bytes=20 * MIB) as ex:

        @torch.compile(fullgraph=True, backend="eager")
        def double(x):
            with ex.pool():
                return 2 * x

        y = double(torch.ones(MIB, device=rank.device))
        assert (y.sum().item(), ex.backend.in_pool(y)) == (2 * MIB, False)


@ONLY_ON_GPU
@on_ranks(1)
def test_any_size_that_fits_gets_the_pool_even_after_it_was_full(rank):
    with rank.exchange(direct_bytes=64 * MIB) as ex:
        for mebibytes in (2, 12, 30, 64, 66, 40, 1, 64):
            assert ex.backend.in_pool(pooled(rank, ex, mebibytes)) == (1 < mebibytes <= 64)
        first, second = pooled(rank, ex, 40), pooled(rank, ex, 40)
        assert (ex.backend.in_pool(first), ex.backend.in_pool(second)) == (True, False)
        del first, second
        assert ex.backend.in_pool(pooled(rank, ex, 40))
        reserved = torch.cuda.memory_reserved()
        for _ in range(300):  # Enough for torch's ids to pass the ints that Python never frees.
            pooled(rank, ex, 100)
        assert torch.cuda.memory_reserved() <= reserved + 100 * MIB


@ONLY_ON_GPU
@on_ranks(1)
def test_small_tensors_that_live_on_take_no_room(rank):
    with rank.exchange(direct_bytes=40 * MIB) as ex:
        torch.cuda.current_blas_handle()  # Or the first pool would reserve cuBLAS's workspace.
        kept, reserved, direct = [], torch.cuda.memory_reserved(), []
        for mebibytes in [20] * 8 + [40] * 3:
            with ex.pool():
                kept.append(torch.empty(16, device=rank.device))
                direct.append(ex.backend.in_pool(new(rank, mebibytes)))
        assert direct == [True] * 8 + [False, True, True]
        assert torch.cuda.memory_reserved() <= reserved + 44 * MIB


@ONLY_ON_GPU
@on_ranks(1)
def test_the_pool_shares_its_memory_with_empty(rank):
    with rank.exchange(direct_bytes=64 * MIB) as ex:
        pooled(rank, ex, 64)
        buffer = ex.empty(32 * MIB, torch.uint8)
        tensor = pooled(rank, ex, 32)
        assert ex.backend.in_pool(tensor)
        assert not overlap(tensor, buffer)
        del buffer, tensor
        assert not ex.backend.in_pool(pooled(rank, ex, 64))


@ONLY_ON_GPU
@on_ranks(1)
def test_nesting_threads_and_two_exchanges(rank):
    with rank.exchange(direct_bytes=64 * MIB) as a, rank.exchange(direct_bytes=64 * MIB) as b:
        tensors = {}

        def elsewhere():
            tensors["plain"], tensors["thread"] = new(rank, 12), pooled(rank, b, 12)

        with a.pool():
            with b.pool():
                tensors["inner"], tensors["innermost"] = new(rank, 12), pooled(rank, a, 12)
                pooled(rank, b, 12)
                thread = threading.Thread(target=elsewhere)
                thread.start()
                thread.join()
            tensors["outer"] = new(rank, 12)
        tensors["after"] = new(rank, 12)
        for ex, names in ((a, {"outer", "innermost"}), (b, {"inner", "thread"})):
            assert {name for name, tensor in tensors.items() if ex.backend.in_pool(tensor)} == names


@ONLY_ON_GPU
@on_ranks(1)
def test_another_stream_gets_memory_only_after_its_last_use(rank):
    with rank.exchange(direct_bytes=20 * MIB) as ex:
        first = pooled(rank, ex, 20).fill_(1)
        other = rank.new_stream()
        rank.delay(0.1)
        copy = first.clone()
        del first
        with other:
            pooled(rank, ex, 20)  # It finds no room, which makes the next one take the first stream's.
            assert ex.backend.in_pool(pooled(rank, ex, 20).fill_(2))
        rank.wait_for_device()
        assert (copy == 1).all()


@ONLY_ON_GPU
@on_ranks(1)
def test_a_graph_keeps_its_memory_for_as_long_as_it_lasts(rank):
    with rank.exchange(direct_bytes=40 * MIB) as ex:

        def capture(**options):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
                layers = [pooled(rank, ex, 20).fill_(1).data_ptr() for _ in range(3)]
            assert len(set(layers)) == 1
            return graph, layers[0]

        pooled(rank, ex, 40)  # A warm-up must leave the room to the capture.
        graph, address = capture()
        sharing, same = capture(pool=graph.pool())
        assert address == same
        assert ex.backend.native.direct_memory().holds(address)
        eager = pooled(rank, ex, 20).fill_(2)
        assert ex.backend.in_pool(eager)
        apart, ordinary = capture()
        assert not ex.backend.native.direct_memory().holds(ordinary)
        with ex.pool(), torch.cuda.graph(outer := torch.cuda.CUDAGraph()):
            assert not ex.backend.in_pool(new(rank, 20).fill_(3))
        for each in (graph, sharing, apart, outer):
            each.replay()
        assert (eager == 2).all()
        del eager
        assert not any(ex.backend.in_pool(pooled(rank, ex, 40)) for _ in range(2))

        del graph, sharing, apart, outer, each
        torch._C._cuda_clearCublasWorkspaces()  # One may be in the first graph's memory.
        gc.collect()
        torch.cuda.empty_cache()
        assert ex.backend.in_pool(pooled(rank, ex, 40))


@ONLY_ON_GPU
@on_ranks(2, across=False)
def test_a_captured_step_combines_from_the_pool(rank):
    (x, ids), matrix = batch(rank, 0), doubling(rank)
    with rank.exchange(hidden=hidden(rank), direct_bytes=20 * MIB) as ex, torch.no_grad():

        def step():
            got = ex.dispatch(x, ids, capacity=4 * len(x))
            with ex.pool():
                y = got.x @ matrix
            assert ex.backend.in_pool(y)
            return ex.combine(y, got.route)

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        for seed in (1, 2):
            for tensor, values in zip((x, ids), batch(rank, seed), strict=True):
                tensor.copy_(values)
            graph.replay()
            assert torch.equal(out, 4 * x)


@ONLY_ON_GPU
@on_ranks(1)
def test_tensors_outlive_regrouping_growth_and_the_exchange(rank):
    with rank.exchange(direct_bytes=64 * MIB, grow=True) as ex:
        kept = pooled(rank, ex, 20)
        with ex.pool(), pytest.raises(ferry_ep.Error, match=r"release cannot run while a pool\(\) is"):
            ex.release()
        ex.release()
        with pytest.raises(ferry_ep.Error, match="resume"):
            ex.pool()
        ex.resume()
        ex.exclude([])
        kept.fill_(7)
        wide = torch.ones(1, 1 << 20, dtype=torch.bfloat16, device=rank.device)
        ex.dispatch(wide, torch.zeros(1, 2, dtype=torch.int64, device=rank.device))
        later = pooled(rank, ex, 40).fill_(8)
        assert ex.backend.in_pool(later)
    del ex
    gc.collect()
    torch.cuda.empty_cache()
    assert (kept == 7).all()
    assert (later == 8).all()


@ONLY_ON_GPU
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@on_ranks(2, across=False)
def test_layers_take_turns_at_the_pool_in_training(rank, dtype):
    results = []
    for direct_bytes in (0, 20 * MIB):
        with rank.exchange(hidden=hidden(rank), direct_bytes=direct_bytes) as ex:
            direct, combine = [], ex.combine

            def watched(y, *arguments, direct=direct, ex=ex, combine=combine):
                direct.append(ex.backend.in_pool(y))
                return combine(y, *arguments)

            ex.combine = watched
            torch.manual_seed(0)
            model = torch.nn.Sequential(*(ferry_ep.nn.MoE(ex, 64, dtype) for _ in range(3)))
            out = model(batch(rank, 0)[0].to(dtype))

            def watched_back(call, direct=direct, ex=ex, combine=ex.backend.combine):
                if call.y.shape[-1] == hidden(rank):
                    direct.append(ex.backend.in_pool(call.y) and call.scalars is None)
                return combine(call)

            ex.backend.combine = watched_back
            out.float().square().sum().backward()
            assert direct == [direct_bytes > 0] * 5  # The first layer's tokens need no gradient.
            results.append([out, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)
