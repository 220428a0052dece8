"""Ranks that fork, as they do for a data loader's workers."""

import gc
import os
import signal
import time
import traceback

import pytest
import torch.distributed as dist

import ferry_ep
from ranks import on_ranks
from test_faults import Trip, blamed, exchange

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def fork(body, seconds=20):
    """Returns the child, which ends with 0 if `body` does not raise."""
    if child := os.fork():
        return child
    try:
        signal.alarm(seconds)
        body()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@on_ranks(2)
def test_a_child_can_close_and_drop_its_copy(rank):
    held = [exchange(rank)]

    def drop():
        held.pop().close()
        gc.collect()

    for _ in range(2):
        Trip(rank, held[0]).check(2)
        assert exit_code(fork(drop)) == 0
    held[0].exclude([])
    Trip(rank, held[0]).check(2)
    held[0].close()


@on_ranks(2)
def test_a_child_cannot_call_as_its_parent(rank):
    with exchange(rank) as ex:
        trip = Trip(rank, ex)

        def call():
            # A child cannot allocate on a GPU, so there torch refuses a dispatch first.
            for action in (ex.synchronize, ex.stats, *([] if rank.on_gpu else [trip.queue])):
                with pytest.raises(ferry_ep.Error, match="forked from the exchange's"):
                    action()

        assert exit_code(fork(call)) == 0
        trip.check(2)


@on_ranks(2, across=False, fresh=True)
def test_a_child_does_not_keep_a_dead_rank_alive(rank, tmp_path):
    ex = exchange(rank, timeout=15)
    named, given_up = tmp_path / "named", tmp_path / "given up"

    def linger():
        for _ in range(300):
            if named.exists():
                return
            time.sleep(0.1)
        given_up.touch()

    if rank.index == 1:
        fork(linger, 40)
        dist.barrier()
        os._exit(0)
    dist.barrier()
    try:
        assert blamed(lambda: ex.exclude([])) == [1]
    finally:
        named.touch()
    assert not given_up.exists()
    ex.exclude([1])
    Trip(rank, ex).check(1)
