"""Runs in a network namespace of its own, and makes a second one. Ranks 0 to 2 are there, and rank 3 is here.

Connections to the other host are refused in each case: by a firewall, or because the ranks were killed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from joiners import call, serve
from other_host import group_of, second_host
from ranks import PATIENCE

RESET_BOTH_WAYS = """table inet cut {
    chain in { type filter hook input priority 0
        iifname cable tcp flags & rst == 0 reject with tcp reset; }
    chain out { type filter hook output priority 0
        oifname cable tcp flags & rst == 0 reject with tcp reset; }
}"""


@contextlib.contextmanager
def firewall():
    subprocess.run(["nft", RESET_BOTH_WAYS], check=True)
    yield
    subprocess.run(["nft", "delete table inet cut"], check=True)


def only_the_larger_side_carries_on(group):
    with firewall():
        cut_off = group.members.pop(3).start(call, "exclude", [0, 1, 2])
        group.run(call, "exclude", [3])
        group.run(serve, 0, [3])
        assert cut_off.error().ranks == [3]
    group.members[3] = cut_off
    group.run(call, "include", [3])
    group.run(serve, 1)


def a_rank_vouches_for_deaths_on_its_host(group):
    """Ranks 0 and 1 would win a tie, and the firewall keeps rank 3 from seeing them end."""
    with firewall():
        for rank in (0, 1):
            group.members.pop(rank).kill()
    group.run(call, "exclude", [0, 1])
    group.run(serve, 2, [0, 1])


def sockets_with_unread_data(host):
    listening = "0A"
    rows = [line.split() for line in Path(f"/proc/{host}/net/tcp").read_text().splitlines()[1:]]
    return sum(state != listening and int(queues[-8:], 16) > 0 for _, _, _, state, queues, *_ in rows)


def one_rank_outlives_a_whole_host(group, other):
    """The others are killed with messages unread, for which their kernel sends resets."""
    victims = [group.members.pop(rank) for rank in range(3)]
    for victim in victims:
        os.kill(victim.process.pid, signal.SIGSTOP)
    group.start(call, "exclude", [0, 1, 2])
    for _ in range(PATIENCE * 100):
        if sockets_with_unread_data(other) >= len(victims):
            break
        time.sleep(0.01)
    for victim in victims:
        victim.kill()
    group.results()
    group.run(serve, 3, [0, 1, 2])


if __name__ == "__main__":
    with second_host() as other_host:
        hosts = dict.fromkeys(range(3), other_host)
        with group_of(sys.argv[1], 4, hosts=hosts, timeout=4) as ranks:
            only_the_larger_side_carries_on(ranks)
            a_rank_vouches_for_deaths_on_its_host(ranks)
        with group_of(sys.argv[1], 4, hosts=hosts) as ranks:
            one_rank_outlives_a_whole_host(ranks, other_host)
    print("told apart")
