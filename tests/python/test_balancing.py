"""An exchange with spare slots evens out the loads, and gives the results of one without."""

import argparse
import contextlib
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ferry_ep.backend
import ferry_ep.nn
import joiners
from ferry_ep import _native, plan
from ferry_ep.bench import measure, plot, report
from ferry_ep.nn._slots import run_experts
from ranks import ONLY_ON_GPU, on_ranks
from reference import Job, assert_bits
from test_plot import session_of
from training import HIDDEN, TOPK, Net, assert_same_gradients, gathered, mean_loss, own_loss, unsharded

TOKENS = [41, 0, 17, 30]


def hot_job(tokens, experts, seed=0, as_map=False, **options):
    """Most tokens choose expert 1, and the ids also have -1 and repeats."""
    job = Job(tokens, experts, HIDDEN, TOPK, seed=seed, as_map=as_map, **options)
    for batch in job.batches:
        batch.ids[len(batch.ids) // 8 :, 1] = 1
    job.place()
    return job


def by_slots(job, ex, spares):
    """The same job with the slots as its experts, and each slot's expert. The C++ tests check the planner."""
    ranks, balancing = len(job.batches), _native.Balancing(job.experts, spares, 0)
    slots = balancing.slots(ranks)
    planner = _native.BalanceEstimate(balancing, ex.nodes, HIDDEN, job.batches[0].ids.shape[1])
    for rank, batch in enumerate(job.batches):
        planner.count(rank, batch.ids)
    moved = Job([0] * ranks, slots, HIDDEN, as_map=job.as_map, **job.options)
    moved.batches = [dataclasses.replace(batch, ids=batch.ids.clone()) for batch in job.batches]
    for rank, batch in enumerate(moved.batches):
        planner.assign(rank, batch.ids)
    table = torch.tensor(planner.slot_experts(), dtype=torch.int32)
    for batch in moved.batches if job.as_map else []:
        chosen = (batch.ids[:, :, None] == torch.arange(slots)).any(1)
        batch.ids, batch.weights = torch.arange(slots).where(chosen, -1), batch.weights[:, table.long()]
    moved.place()
    return moved, table.view(ranks, -1)


@on_ranks(4)
def test_rows_follow_the_plan(rank):
    layouts = [{"align": 3}, {"layout": "rank"}, {"layout": "masked", "capacity": 64}, {"capacity": 70}]
    # With 5 experts, the ranks have 2, 2, 1 and none.
    for experts, spares in (8, 2), (5, 1):
        with rank.exchange(experts, HIDDEN, spare_experts=spares) as ex:
            totals = torch.zeros(experts, dtype=torch.int64)
            for seed, options in enumerate(layouts * 2):
                job = hot_job(TOKENS, experts, seed, as_map=seed >= len(layouts), **options)
                moved, table = by_slots(job, ex, spares)
                x, routing, weights = job.arguments(rank)
                if seed % 3:
                    got = ex.dispatch(x, routing, weights, **options)
                else:
                    got = ex.send_dispatch(x, routing, weights, **options).receive()
                moved.check_dispatch(rank, got)
                assert_bits(got.spare_experts, table[rank.index, len(ex.local_experts) :])
                assert (table == 1).sum() > 1
                again = ex.dispatch(x, None, weights, route=got.route)
                moved.check_dispatch(rank, again)
                assert_bits(again.spare_experts, got.spare_experts)
                ids = torch.cat([batch.ids for batch in job.batches])
                totals += ids[ids >= 0].bincount(minlength=experts)
            assert ex.stats()["expert_rows"] == totals[list(ex.local_experts)].tolist()
            assert ex.stats()["host_waits"] == 4


def layer(ex, x, routing, weights, factors, round_once=False, **options):
    """Each expert multiplies the columns of its rows by its factors."""
    got = ex.dispatch(x, routing, None if round_once else weights, **options)
    if got.spare_experts is not None:
        factors = torch.cat([factors, ex.replicate(factors, got.route)])
    if options:
        y = got.x * factors[:, None]
    else:
        # On a GPU the gradient of `repeat_interleave` is summed by atomics, in any order.
        groups = zip(got.x.split(got.counts.tolist()), factors, strict=True)
        y = torch.cat([rows * factor for rows, factor in groups]) if len(factors) else got.x * factors.sum(0)
    return ex.combine(y, got.route, weights if round_once else got.weights, round_once=round_once)


def inputs_of(rank, ex, job):
    factors = torch.randn(job.experts, HIDDEN, generator=torch.Generator().manual_seed(1))
    x, routing, weights = job.arguments(rank)
    return x, routing, weights, factors[list(ex.local_experts)].to(x)


def with_gradients(function, ex, x, routing, weights, factors, **options):
    leaves = [each.detach().requires_grad_() for each in (x, weights, factors)]
    out = function(ex, leaves[0], routing, *leaves[1:], **options)
    return out, *torch.autograd.grad(out, leaves, x)


@on_ranks(4)
def test_results_and_gradients_are_those_without_balancing(rank):
    with rank.exchange(5, HIDDEN, spare_experts=2) as ex, rank.exchange(5, HIDDEN) as plain:
        for options in {}, {"layout": "masked", "capacity": 128}:
            inputs = inputs_of(rank, ex, hot_job(TOKENS, 5))
            assert_bits(layer(ex, *inputs, True, **options), layer(plain, *inputs, True, **options))
            for as_map in False, True:
                inputs = inputs_of(rank, ex, hot_job(TOKENS, 5, as_map=as_map, dtype=torch.float32))
                got = with_gradients(layer, ex, *inputs, **options)
                torch.testing.assert_close(
                    got, with_gradients(layer, plain, *inputs, **options), atol=1e-4, rtol=1e-4
                )
                for first, second in zip(got, with_gradients(layer, ex, *inputs, **options), strict=True):
                    assert_bits(first, second)


@on_ranks(4)
def test_replicate_takes_any_tensor(rank):
    random = torch.Generator().manual_seed(0)
    weights = [
        torch.randn(5, 37, 11, generator=random).bfloat16().mT,  # Several pieces, the last with padding.
        torch.randn(5, 64, generator=random).to(torch.float8_e4m3fn),
        torch.randint(1 << 60, (5, 3), generator=random),
        torch.randn(5, generator=random).double(),
        torch.empty(5, 0),
    ]
    with rank.exchange(5, HIDDEN, spare_experts=2) as ex:
        own = slice(ex.local_experts.start, ex.local_experts.stop)
        for options in {}, {"capacity": 200}:
            got = ex.dispatch(*hot_job(TOKENS, 5).arguments(rank), **options)
            ids = got.spare_experts.cpu().long()
            assert len(ids) == 4 - len(ex.local_experts)
            for weight in weights:
                with rank.new_stream():
                    spare = ex.replicate(weight.to(rank.device)[own], got.route)
                rank.wait_for_device()
                want = [weight[expert] if expert >= 0 else torch.zeros_like(weight[0]) for expert in ids]
                assert_bits(spare, torch.stack(want))


@on_ranks(4)
def test_slots_are_added_in_place_on_any_nodes(rank):
    table = torch.tensor([[3], [0], [0], [-1]], dtype=torch.int32, device=rank.device)
    totals = torch.full((1, 8), rank.index + 1.0, device=rank.device)
    with rank.exchange() as ex:
        ferry_ep.backend.add_from_slots(ex.backend, 10 * totals, totals, table)
    assert totals.tolist() == [[[51, 2, 3, 14][rank.index]] * 8]


@on_ranks(2, across=False)
def test_an_even_batch_and_a_costly_copy_move_nothing(rank):
    x = torch.ones(100, HIDDEN, device=rank.device)
    ids = torch.tensor([[0, 2]] * 99 + [[0, 1]], device=rank.device)
    for batch, expert_bytes, rows in (ids, None, 202), (ids % 2, 1 << 20, 400), (ids % 2, 1 << 10, 201):
        with rank.exchange(4, HIDDEN, spare_experts=1, expert_bytes=expert_bytes) as ex:
            got = ex.dispatch(x, batch)
            assert abs(len(got.x) - 200) == rows - 200
            assert got.spare_experts.tolist() == [0 if rows == 201 and rank.index == 1 else -1]


@on_ranks(3)
def test_an_excluded_rank_gets_no_replica(rank):
    with rank.exchange(6, HIDDEN, spare_experts=1) as ex:
        x, ids = torch.ones(10, HIDDEN, device=rank.device), torch.tensor([[0, 2]] * 10, device=rank.device)
        factors = torch.full((2, HIDDEN), rank.index + 3.0, device=rank.device)
        before = ex.dispatch(x, ids)
        ex.synchronize()
        dist.barrier()
        ex.exclude([1])
        if rank.index != 1:
            with pytest.raises(ValueError, match="route is from before"):
                ex.replicate(factors, before.route)
            got = ex.dispatch(x, ids)
            assert got.counts.tolist() == ([10, 0, 0] if rank.index == 0 else [0, 0, 10])
            assert_bits(layer(ex, x, ids, torch.ones(10, 2, device=rank.device), factors), 3 * x)
        dist.barrier()


def serve_one_expert(own):
    x = torch.full((12, joiners.HIDDEN), own.ex.rank + 1.0, device=own.device)
    ids = torch.tensor([[0, -1, -1]] * 12, device=own.device)
    factors = torch.full_like(x[: len(own.ex.local_experts)], own.ex.rank + 2)
    assert_bits(layer(own.ex, x, ids, torch.ones_like(ids).float(), factors), 2 * x)
    return own.ex.dispatch(x, ids).counts.tolist()


def test_a_new_process_takes_replicas(device, tmp_path, gpu_environment):
    with joiners.Group(tmp_path, 1, device, gpu_environment, max_ranks=2, spare_experts=1) as group:
        assert group.run(serve_one_expert) == [[12, 0, 0, 0, 0, 0, 0]]
        group.include({1: group.invite(1)})
        assert group.run(serve_one_expert) == [[12, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 12]]


@on_ranks(2, across=False)
def test_a_refused_call_can_be_made_again(rank):
    for options, message in [
        ({"spare_experts": -1}, "spare_experts is -1"),
        ({"spare_experts": 4095}, "8194 slots; use at most 8192"),
        ({"expert_bytes": 8}, "expert_bytes is 8, but spare_experts is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            rank.exchange(**options)
    with pytest.raises(ferry_ep.Error, match="disagree on expert_bytes"):
        rank.exchange(spare_experts=1, expert_bytes=1 + rank.index)

    job = hot_job([20, 9], 4)
    x, ids, _ = job.arguments(rank)
    with rank.exchange(4, HIDDEN, spare_experts=1) as ex, rank.exchange(4, HIDDEN) as plain:
        if rank.index == 0:
            with pytest.raises(ValueError, match="align is 2"):
                ex.dispatch(x, ids, layout="rank", align=2)
            bad = ids.clone()
            bad[0, 0] = 4  # There is a slot of this number.
            with pytest.raises(ValueError, match=r"topk_idx\[0, 0\] is 4; use an expert from 0 to 3"):
                ex.dispatch(x, bad)
        got = ex.dispatch(x, ids)
        assert len(gathered(got.x)) == sum(int((batch.ids >= 0).sum()) for batch in job.batches)

        other, weight = plain.dispatch(x, ids), x[:2].double()
        assert other.spare_experts is None
        for arguments, message in [
            ((x[:3], got.route), r"weight has shape \[3, 16\]"),
            ((weight, other.route), "route is a Route without a plan"),
            ((weight.clone().requires_grad_(), got.route), "float64 cannot be summed"),
        ]:
            with pytest.raises(ValueError, match=message):
                ex.replicate(*arguments)
        with pytest.raises(ValueError, match="spare_experts=0"):
            plain.replicate(weight, got.route)

        # A balanced dispatch is two calls, and makes neither unless it can make both.
        first = ex.send_dispatch(x, ids)
        second = ex.send_dispatch(x, ids)
        calls = ex.stats()["dispatches"]
        with pytest.raises(ValueError, match="receive that one first"):
            ex.dispatch(x, ids)
        assert ex.stats()["dispatches"] == calls
        assert_bits(first.receive().x, second.receive().x)


@on_ranks(2, across=False)
def test_replicas_leave_an_overflow_to_the_combine(rank):
    x, ids = torch.ones(20, HIDDEN, device=rank.device), torch.full((20, TOPK), 2, device=rank.device)
    with rank.exchange(4, HIDDEN, spare_experts=1) as ex:
        got = ex.dispatch(x, ids, capacity=[5, 80][rank.index])
        later = [ex.dispatch(x, ids, capacity=80) for _ in range(3)]
        for _ in range(4):
            ex.replicate(x[:2], later[0].route)
        with pytest.raises(ferry_ep.Error, match="so the combine gave NaN"):  # noqa: PT012
            ex.combine(got.x, got.route)
            ex.synchronize()


@on_ranks(2, across=False)
def test_the_ranks_must_replicate_one_shape(rank):
    with rank.exchange(4, HIDDEN, spare_experts=1) as ex:
        got = ex.dispatch(*hot_job([20, 9], 4).arguments(rank))
        with pytest.raises(ferry_ep.Error, match=r"weight is \[2, 3\] on rank 0 and \[3, 2\] on rank 1"):  # noqa: PT012
            ex.replicate(torch.ones(2, 2 + rank.index, 3 - rank.index, device=rank.device), got.route)
            ex.synchronize()


@pytest.mark.parametrize("columns", [2, 10_000], ids=["a small weight", "a large one"])
@on_ranks(2)
def test_the_ranks_must_replicate_by_one_plan(rank, columns):
    x, weight = torch.ones(20, HIDDEN, device=rank.device), torch.ones(2, columns, device=rank.device)
    with rank.exchange(4, HIDDEN, spare_experts=1) as ex:
        # Rank 1's spare slot has expert 0 in one dispatch, and expert 1 in the other.
        gots = [ex.dispatch(x, torch.full((20, TOPK), hot, device=rank.device)) for hot in (0, 1)]
        message = r"spare experts in route is \w+ on rank 0 and \w+ on rank 1"
        with pytest.raises(ferry_ep.Error, match=message):  # noqa: PT012
            ex.replicate(weight, gots[rank.index].route)
            ex.synchronize()


@on_ranks(2, across=False)
def test_a_compiled_layer_meets_an_eager_one(rank):
    fast = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with rank.exchange(3, HIDDEN, spare_experts=1, timeout=120) as ex:
        inputs = inputs_of(rank, ex, hot_job([20, 9], 3, as_map=True, dtype=torch.float32))
        want = with_gradients(layer, ex, *inputs, layout="masked", capacity=32)
        for function in fast, fast if rank.index == 0 else layer:
            torch.testing.assert_close(
                with_gradients(function, ex, *inputs, layout="masked", capacity=32), want
            )


@ONLY_ON_GPU
@on_ranks(4)
def test_a_graph_plans_at_each_replay(rank):
    options = {"round_once": True, "layout": "masked", "capacity": 128}
    with rank.exchange(5, HIDDEN, spare_experts=2) as ex, rank.exchange(5, HIDDEN) as plain:
        inputs, graph = inputs_of(rank, ex, hot_job(TOKENS, 5)), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer(ex, *inputs, **options)
        for shift in range(3):
            inputs[1].add_(shift).remainder_(5)
            graph.replay()
            assert_bits(out, layer(plain, *inputs, **options))


@pytest.mark.parametrize("mode", ["plain", "capacity", "recomputed", "kept"])
@on_ranks(3, across=False)
def test_a_model_needs_only_the_argument(rank, mode):
    with rank.exchange(4, HIDDEN, spare_experts=1, timeout=60) as ex, rank.exchange(4, HIDDEN) as plain:
        model, unbalanced = Net(ex), Net(plain)
        reference = unsharded(model)
        mean_loss(rank, reference).backward()
        with ferry_ep.nn.fixed_capacity(model, 18) if mode == "capacity" else contextlib.nullcontext():
            if mode in ("plain", "capacity"):
                loss = own_loss(rank, model)
            else:
                keep = {"context_fn": ferry_ep.nn.keep_exchange_results} if mode == "kept" else {}
                loss = checkpoint(own_loss, rank, model, use_reentrant=False, **keep)
            loss.backward()
        ferry_ep.nn.average_gradients(model)
        assert_same_gradients(model, reference, ex)
        # In each layer: the counts, the rows and two weights, and one more in the backward pass.
        assert ex.stats()["dispatches"] == (18 if mode == "recomputed" else 10)
        own_loss(rank, unbalanced)
        for ours, theirs in zip(model.layers, unbalanced.layers, strict=True):
            assert_bits(ours.experts.expert_rows, theirs.experts.expert_rows)
        assert model.state_dict().keys() == unbalanced.state_dict().keys()


class Trace(torch.overrides.TorchFunctionMode):
    """Notes the memory that the host reads, and whether each GEMM or map of pieces is a GEMM."""

    def __init__(self):
        super().__init__()
        self.read, self.steps = set(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.tolist:
            self.read.add(args[0].untyped_storage().data_ptr())
        elif function.__name__ in ("flatten", "matmul"):
            self.steps.append(function.__name__ == "matmul")
        return function(*args, **kwargs or {})


@on_ranks(2, across=False)
def test_a_layer_copies_before_its_gemms_and_waits_for_no_row(rank):
    x, ids = (
        torch.ones(20, HIDDEN, device=rank.device),
        torch.tensor([[0, 0], [1, 2]] * 10, device=rank.device),
    )
    with rank.exchange(4, HIDDEN, spare_experts=1) as ex:
        experts, got = ferry_ep.nn.Experts(ex, 8), ex.dispatch(x, ids)
        with Trace() as trace:
            run_experts(ex, got, experts, experts._weight_names, experts._compute, x.dtype)
        if rank.index == 1:
            assert got.spare_experts.tolist() == [0]
            assert got.counts.untyped_storage().data_ptr() not in trace.read
        assert trace.steps == sorted(trace.steps)
        assert set(trace.steps) == {False, True}


@on_ranks(2)
def test_a_layer_sends_no_weights_for_an_even_batch(rank):
    x = torch.randn(20, HIDDEN, generator=torch.Generator().manual_seed(rank.index)).to(rank.device)
    ids = torch.tensor([[0, 2], [1, 3]] * 10, device=rank.device)

    def passes(ex, fixed=False):
        torch.manual_seed(0)
        experts, before = ferry_ep.nn.Experts(ex, 8), ex.stats()
        with ferry_ep.nn.fixed_capacity(experts, 20) if fixed else contextlib.nullcontext():
            out = experts(x.clone().requires_grad_(), ids, torch.ones(20, 2, device=rank.device))
        results = out, *torch.autograd.grad(out, list(experts.parameters()), x)
        return results, [ex.stats()[name] - before[name] for name in ("dispatches", "combines")]

    with rank.exchange(4, HIDDEN, spare_experts=1) as ex, rank.exchange(4, HIDDEN) as plain:
        want, (dispatches, combines) = passes(plain)
        # A rank with a capacity does not know the plan, so all must make the calls for the two weights.
        for fixed, calls in (False, 0), (rank.index == 0, 2), (True, 2):
            got, made = passes(ex, fixed)
            torch.testing.assert_close(got, want)
            assert made == [dispatches + 1 + calls, combines + calls]


@on_ranks(2, across=False)
def test_compiled_experts_meet_eager_ones_after_an_eager_dispatch(rank):
    x = torch.randn(20, HIDDEN, generator=torch.Generator().manual_seed(rank.index)).to(rank.device)
    fast = torch.compile(run_experts, backend="eager")

    def passes(run, ids):
        before, got = ex.stats()["dispatches"], ex.dispatch(x, torch.tensor(ids * 10, device=rank.device))
        out = ex.combine(run(ex, got, experts, experts._weight_names, experts._compute, x.dtype), got.route)
        return (
            out,
            *torch.autograd.grad(out, list(experts.parameters()), x),
            ex.stats()["dispatches"] - before,
        )

    with rank.exchange(4, HIDDEN, spare_experts=1, timeout=60) as ex:
        torch.manual_seed(0)
        experts = ferry_ep.nn.Experts(ex, 8)
        for ids, dispatches in ([[0, 2], [1, 3]], 3), ([[0, 0], [1, 2]], 5):
            got = passes(fast if rank.index == 0 else run_experts, ids)
            torch.testing.assert_close(got, passes(run_experts, ids))
            assert got[-1] == dispatches


def planned(words):
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    return plan.estimate(plan.resolve(parser.parse_args(words.split())))


@pytest.mark.parametrize(("ranks", "before"), [(8, 1.4), (32, 3), (64, 6)])
def test_two_spare_slots_level_zipf_routing(ranks, before):
    for seed in range(5):
        result = planned(f"--ranks {ranks} --tokens 512 --routing zipf --spare-experts 2 --seed {seed}")
        balance = result["balance"]
        assert report.peak(balance["rows_before"]) > before
        assert report.peak(balance["rows_after"]) <= 1.02
        assert sum(balance["rows_after"]) == ranks * 512 * 8
        # Without regard to nodes, all but one in `nodes` would cross.
        assert balance["replicas_across_nodes"] <= 0.8 * (1 - 1 / result["nodes"]) * balance["replicas"]
    assert f"{report.peak(balance['rows_after']):.2f} x with spare_experts=2" in plan.table(result)


def test_an_expert_is_copied_only_where_that_pays():
    def balance(words):
        return planned(f"--spare-experts 2 {words}")["balance"]

    assert balance("--ranks 8")["replicas"] == 0
    assert balance("--ranks 8 --routing zipf --tokens 64 --expert-bytes 88000000")["replicas"] == 0
    free, costly = (balance(f"--ranks 32 --routing zipf {size}") for size in ("", "--expert-bytes 88000000"))
    assert costly["replicas"] < free["replicas"]
    assert report.peak(costly["rows_after"]) < report.peak(costly["rows_before"]) / 2


@on_ranks(2, across=False)
def test_the_plot_shows_the_loads(rank):
    session = session_of(rank, spare_experts=2, expert_bytes=64, baseline=False)
    with torch.no_grad():
        result = measure.Benchmark(session).run()
    assert result["verified"]
    before, after = (result["balance"][key] for key in ("rows_before", "rows_after"))
    assert before[0] > after[0] == after[1] == sum(before) // 2
    assert "1.00 x with spare_experts=2" in report.table(result)
    if rank.index == 0:
        assert [bar.get_height() for bar in plot.draw(result).axes[-1].patches] == before + after
