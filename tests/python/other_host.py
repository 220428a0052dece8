"""Runs in a network namespace of its own, and makes a second one. New processes join from that other host."""

import contextlib
import subprocess
import sys
import tempfile

from joiners import Group, call, limit_windows, read, serve


def ip(commands, host=None):
    enter = [] if host is None else ["nsenter", "--preserve-credentials", f"--net=/proc/{host}/ns/net"]
    subprocess.run([*enter, "ip", "-batch", "-"], input=commands, text=True, check=True)


def connect_hosts(other):
    ip(f"link add cable type veth peer name cable netns {other}")
    for number, host in enumerate((None, other), 1):
        ip(f"link set lo up\naddress add 10.77.0.{number}/24 dev cable\nlink set cable up", host)


@contextlib.contextmanager
def second_host():
    """Gives a process in a new network namespace, which a cable joins to this one."""
    holder = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        connect_hosts(process.pid)
        yield process.pid


def group_of(folder, size, **options):
    environment = {"FERRY_CONTROL_INTERFACE": "", "GLOO_SOCKET_IFNAME": "cable"}
    return Group(tempfile.mkdtemp(dir=folder), size, "cpu", environment, transport="libfabric:tcp", **options)


def replace_a_rank(folder, other):
    with group_of(folder, 3) as group:
        group.kill(1)
        lack_the_memory_for_a_second_node(group, other)
        for host, nodes in ((other, (0, 1, 0)), (other, (0, 1, 0)), (None, (0, 0, 0))):
            if 1 in group.members:
                group.kill(1)
            print(f"pause {group.include({1: group.invite(1, host=host)}):.3f}")
            assert group.run(read, "nodes") == [nodes] * 3
            group.run(serve, 1)


def lack_the_memory_for_a_second_node(group, other):
    group.members[0].run(limit_windows, True)
    newcomer = group.invite(1, host=other)
    for error in group.errors(call, "include", [1]):
        assert "the group carries on without rank 1: set-up failed on rank 0" in str(error), error
    assert "the group carries on without this rank" in str(newcomer.error())
    assert group.run(read, "nodes") == [(0, 0, 0)] * 2
    group.run(serve, 1, [1])
    group.members[0].run(limit_windows, False)


def fill_a_planned_node(folder, other):
    with group_of(folder, 2, max_ranks=4, ranks_per_node=2) as group:
        group.run(serve, 2, [2, 3])
        group.include({rank: group.invite(rank, rank - 2, other) for rank in (2, 3)})
        assert group.run(read, "nodes") == [(0, 0, 1, 1)] * 4
        group.run(serve, 3)
        # The ranks that were there first are replaced too, by tickets from the other host.
        group.kill(0, 1)
        group.include({rank: group.invite(rank) for rank in (0, 1)})
        group.run(serve, 4)
        group.run(call, "close")


if __name__ == "__main__":
    with second_host() as other_host:
        replace_a_rank(sys.argv[1], other_host)
        fill_a_planned_node(sys.argv[1], other_host)
    print("joined")
