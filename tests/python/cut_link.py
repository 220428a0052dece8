"""Runs under `two_hosts`. The second host cuts its link in mid-loop, and later mends it.

It does so by its "cable" or by a "firewall", as the argument says.
"""

import subprocess
import sys
import threading

import torch
import torch.distributed as dist

import ferry_ep
from ranks import Rank
from test_faults import Trip, blamed

REJECT_BOTH_WAYS = """table inet cut {
    chain in { type filter hook input priority 0; iifname cable meta l4proto tcp reject; }
    chain out { type filter hook output priority 0; oifname cable meta l4proto tcp reject; }
}"""
CUT, MEND = {
    "cable": (["ip", "link", "set", "cable", "down"], ["ip", "link", "set", "cable", "up"]),
    "firewall": (["nft", REJECT_BOTH_WAYS], ["nft", "delete table inet cut"]),
}[sys.argv[1]]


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
    threading.Timer(0.1, subprocess.check_call, [CUT]).start()
    assert blamed(loop) == [0, 1]
    # It is the smaller side, so it may not carry on alone.
    assert blamed(lambda: ex.exclude([0, 1])) == [2]
    subprocess.check_call(MEND)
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
