"""`ferry_ep.Recovery`. test_deep_ep_shrink.py tries its protocol harder, through the drop-in."""

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from ranks import on_ranks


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
