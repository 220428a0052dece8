"""`ferry_ep.Recovery`. test_deep_ep_shrink.py tries its protocol harder, through the drop-in."""

import os
import random
import threading

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from ranks import ONLY_ON_GPU, on_ranks


def layer(rank, recovery, before_combine=lambda: None):
    """Each token chooses every rank's one expert, and rank r's multiplies by 2^r. Returns the one sum."""
    x = torch.ones(2, 512, device=rank.device)
    ids = torch.arange(rank.size, device=rank.device).repeat(2, 1)
    got = recovery.dispatch(x, ids, capacity=2 * rank.size)
    before_combine()
    (total,) = recovery.combine(got.x * 2**rank.index, got.route, torch.ones_like(ids).float()).unique()
    return total.item()


def masks_of(rank, recovery):
    with torch.inference_mode():  # vLLM makes it in a step, and asks again outside one.
        status = torch.empty(rank.size, dtype=torch.int32, device=rank.device)
    recovery.query_masks(status)
    return status.tolist()


@on_ranks(3)
def test_calls_lose_only_the_experts_of_a_silent_rank(rank):
    recovery = ferry_ep.Recovery(rank.exchange(3, topk=3, auto_exclude=True, timeout=1.5))
    dist.barrier()
    assert layer(rank, recovery) == 7
    if rank.index == 1:
        assert layer(rank, recovery, dist.barrier) == 2
    else:
        assert layer(rank, recovery) == 5
        assert masks_of(rank, recovery) == [0, 1, 0]
        dist.barrier()
    dist.barrier()
    recovery.clear_masks()
    assert layer(rank, recovery) == 7
    recovery.update_mask(2, rank.index == 0)
    assert layer(rank, recovery) == (3 if rank.index == 0 else 7)
    dist.barrier()
    recovery.close()


@on_ranks(1)
def test_it_refuses_what_it_could_not_repeat(rank):
    x, ids = torch.ones(2, 512, device=rank.device), torch.zeros(2, 2, dtype=torch.int64, device=rank.device)
    with rank.exchange() as ex, pytest.raises(ValueError, match="auto_exclude=True"):
        ferry_ep.Recovery(ex)
    with rank.exchange(auto_exclude=True) as ex:
        recovery, plain = ferry_ep.Recovery(ex), ex.dispatch(x, ids, layout="masked", capacity=4)
        with pytest.raises(ValueError, match="pass expert ids"):
            recovery.dispatch(x, ids.new_ones((2, 4), dtype=torch.bool), capacity=4)
        with pytest.raises(ValueError, match="a route of this Recovery"):
            recovery.combine(plain.x, plain.route, ids.float())
        got = recovery.dispatch(x, ids, capacity=4)
        with pytest.raises(ValueError, match="route is not from a dispatch of this exchange"):
            ex.combine(got.x, got.route)
        recovery.close()


@on_ranks(1)
def test_a_mask_for_no_rank_is_refused(rank):
    recovery = ferry_ep.Recovery(rank.exchange(auto_exclude=True))
    with pytest.raises(ValueError, match=r"^rank is 5; use a rank from 0 to 0"):
        recovery.update_mask(5, True)
    recovery.close()


def balanced_layer(rank, recovery, pause=lambda moment: None):
    """Expert e multiplies by 4^e. Rank 0's expert gets 12 of the 18 rows, so ranks 1 and 2 get replicas."""
    x = torch.ones(3, 512, device=rank.device)
    ids = torch.tensor([[0, 0], [0, 1], [0, 2]], device=rank.device)
    factor = torch.full((1, 512), 4.0**rank.index, device=rank.device)
    pause("plan")
    got = recovery.dispatch(x, ids, capacity=12)
    pause("replicate")
    factors = torch.cat([factor, recovery.replicate(factor, got.route)])
    pause("combine")
    out = recovery.combine(got.x * factors[:, None], got.route, torch.ones_like(ids).float())
    assert (out == out[:, :1]).all()
    return out[:, 0].tolist(), got.spare_experts.tolist()


def balanced_recovery(rank, timeout=1.5):
    exchange = rank.exchange(3, spare_experts=1, auto_exclude=True, timeout=timeout)
    dist.barrier()
    return ferry_ep.Recovery(exchange)


# Expert 0 keeps the 4 rows of rank 0 and the first 2 of rank 1. Rank 2 takes the next 3, and rank 1 the rest.
@pytest.mark.parametrize(
    ("silent", "moment", "sums"),
    [
        (1, "plan", [[2, 1, 17], [0, 4, 0], [2, 1, 17]]),
        (1, "combine", [[2, 1, 17], [0, 4, 0], [1, 0, 16]]),
        (0, "replicate", [[2, 1, 1], [0, 4, 16], [0, 4, 16]]),
    ],
)
@on_ranks(3, across=False)
def test_balanced_calls_carry_on_without_a_silent_rank(rank, silent, moment, sums):
    recovery, whole = balanced_recovery(rank), ([2, 5, 17], [0 if rank.index else -1])
    assert balanced_layer(rank, recovery) == whole
    got, _ = balanced_layer(
        rank, recovery, lambda now: (rank.index, now) == (silent, moment) and dist.barrier()
    )
    assert got == sums[rank.index]
    if rank.index != silent:
        assert balanced_layer(rank, recovery)[0] == ([2, 1, 17] if silent else [0, 4, 16])
        dist.barrier()
    dist.barrier()
    recovery.clear_masks()
    assert balanced_layer(rank, recovery) == whole
    dist.barrier()
    recovery.close()


@on_ranks(3)
def test_a_mask_follows_the_expert_and_a_refused_dispatch_keeps_the_plan(rank):
    recovery = balanced_recovery(rank, timeout=20)
    x, ids = torch.ones(3, 512, device=rank.device), torch.full((3, 2), 3, device=rank.device)
    if rank.index == 0 and not rank.on_gpu:  # A GPU reports a bad id later.
        with pytest.raises(ValueError, match=r"topk_idx\[0, 0\] is 3"):
            recovery.dispatch(x, ids, capacity=12)
    assert balanced_layer(rank, recovery)[0] == [2, 5, 17]
    for masked, sums in (1, [2, 1, 17]), (0, [0, 4, 16]):
        recovery.clear_masks()

        def mask(moment, masked=masked):
            recovery.update_mask(masked, rank.index == 2 and moment == "combine")

        assert balanced_layer(rank, recovery, mask)[0] == (sums if rank.index == 2 else [2, 5, 17])
    got = recovery.dispatch(x, ids - 1, capacity=18)
    with pytest.raises(ValueError, match="call that Recovery's replicate"):
        recovery._exchange.replicate(x[:1], got.route)
    with pytest.raises(ValueError, match="this Recovery's dispatch"):
        recovery.replicate(x[:1], None)
    dist.barrier()
    recovery.close()


@pytest.mark.parametrize(("provider", "skipped_before"), [(None, False), ("tcp", True)])
@on_ranks(3)
def test_a_batch_too_large_to_skip_a_rank_fails_on_all_that_remain(rank, skipped_before):
    """The calls are those of a graph. Only rank 0's batch is large."""

    def trip(tokens):
        ids = torch.arange(3, device=rank.device).repeat(tokens, 1)
        got = ex.dispatch(torch.ones(tokens, 512, device=rank.device), ids, capacity=1200)
        out = ex.combine(got.x, got.route)
        ex.synchronize()
        return out.unique().tolist()

    flags = torch.zeros(3, dtype=torch.bool, device=rank.device)
    with rank.exchange(3, topk=3, auto_exclude=True, timeout=1) as ex:
        ex.backend.native.skip_silent_ranks(flags.data_ptr())
        ex.step = 0
        dist.barrier()
        if rank.index != 2:
            assert not skipped_before or trip(2) == [2]
            with pytest.raises(ferry_ep.PeerError) as raised:
                trip([1100, 2][rank.index])
            assert raised.value.ranks == [2]
            assert trip([1100, 2][rank.index]) == [2]
        dist.barrier()


@ONLY_ON_GPU
@pytest.mark.parametrize("next_call", ["check", "dispatch"])
@on_ranks(3, across=False)
def test_a_failed_replay_is_raised_to_a_program_that_never_queries_the_masks(rank, next_call):
    recovery = ferry_ep.Recovery(rank.exchange(3, topk=3, auto_exclude=True, timeout=1.5))
    x, ids = torch.ones(1100, 512, device=rank.device), torch.arange(3, device=rank.device).repeat(1100, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = recovery.dispatch(x, ids, capacity=3300)
        out = recovery.combine(got.x, got.route, torch.ones_like(ids).float())
    dist.barrier()
    if rank.index != 1:
        graph.replay()
        assert out.isnan().all()
        with pytest.raises(ferry_ep.PeerError) as raised:
            recovery.check() if next_call == "check" else layer(rank, recovery)
        assert raised.value.ranks == [1]
        graph.replay()
        assert (out == 2).all()
        recovery.check()
    dist.barrier()
    recovery.close()


@ONLY_ON_GPU
@on_ranks(3)
def test_a_balanced_graph_fails_once_and_stays_valid(rank):
    recovery = balanced_recovery(rank)
    x, ids = torch.ones(3, 512, device=rank.device), torch.zeros(3, 2, dtype=torch.int64, device=rank.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = recovery.dispatch(x, ids, capacity=18)
        factors = torch.cat([x[:1], recovery.replicate(x[:1], got.route)])
        out = recovery.combine(got.x * factors[:, None], got.route, torch.ones_like(ids).float())
    dist.barrier()
    if rank.index != 1:
        graph.replay()
        assert out.isnan().all()
        assert masks_of(rank, recovery) == [0, 1, 0]
        graph.replay()
        assert (out == 2).all()
    dist.barrier()
    recovery.close()


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("FERRY_TEST_FAULT_RUNS", "8")) // 8))
@on_ranks(4, fresh=True, across=False)
def test_a_random_kill_never_gives_a_row_the_wrong_replica(rank, seed):
    """Expert e adds 1 to column e, so a sum shows which experts had the token's rows."""
    draws, own = random.Random(seed), torch.eye(4, 512)[rank.index, None]
    victim, delay = draws.randrange(4), draws.uniform(0.01, 0.1)
    recovery = ferry_ep.Recovery(rank.exchange(4, spare_experts=2, auto_exclude=True, timeout=1.5))
    dist.barrier()
    if rank.index == victim:
        threading.Timer(delay, os._exit, [0]).start()
    steps_without = 0
    for step in range(10**5):
        ids = torch.tensor([[step % 4, step // 4 % 4]] * 7 + [[0, 1], [2, 3]])
        x = torch.full((9, 512), float(steps_without >= 5))  # The ranks vote on when to stop.
        got = recovery.dispatch(x, ids, capacity=72)
        stops = any(rows[:count].any() for rows, count in zip(got.x, got.counts, strict=True))
        y = torch.cat([own, recovery.replicate(own, got.route)])[:, None].repeat(1, 72, 1)
        out = recovery.combine(y, got.route, torch.ones(9, 2))[:, :4]
        want = torch.eye(4)[ids].sum(1)
        if steps_without > 0:
            want[:, victim] = 0
        steps_without += any(masks_of(rank, recovery))
        assert torch.equal(out, want) or (steps_without == 1 and (out <= want).all()), (step, out)
        if stops:
            break
    assert masks_of(rank, recovery) == [index == victim for index in range(4)]
