"""Runs under `two_hosts`. The second host pulls its cable in mid-loop, and later plugs it in again."""

import subprocess
import threading

import torch
import torch.distributed as dist

import ferry_ep
from ranks import Rank
from test_faults import Trip, blamed


def set_cable(state):
    subprocess.run(["ip", "link", "set", "cable", state], check=True)


def loop():
    for _ in range(10**5):
        trip.check(3)


dist.init_process_group("gloo")
rank = Rank(dist.get_rank(), 3, torch.device("cpu"))
ex = ferry_ep.Exchange(None, 3, 512, 3, 64, "cpu", timeout=2)
ex.step = 0
trip = Trip(rank, ex, tokens=100)
dist.barrier()
if rank.index == 2:
    threading.Timer(0.1, set_cable, ["down"]).start()
    assert blamed(loop) == [0, 1]
    # It is the smaller side, so it may not carry on alone.
    assert blamed(lambda: ex.exclude([0, 1])) == [2]
    set_cable("up")
else:
    assert blamed(loop) == [2]
    ex.exclude([2])
    trip.check(2)
dist.barrier()
ex.include([2])
trip.check(3)
print("rejoined")
# It exits after its group, and without closing.
dist.destroy_process_group()
