"""New processes that take the place of a dead rank, or an empty one. The C++ tests cover more shapes."""

import contextlib
import os
import pickle
import random
import signal
import statistics
from pathlib import Path

import pytest

import ferry_ep
from joiners import (
    Failed,
    Group,
    await_joining,
    call,
    capture,
    decode,
    describe_failure,
    join,
    join_with_bytes,
    libfabric_major,
    read,
    recover,
    replay,
    resources,
    serve,
    serve_a_hot_expert,
    serve_until_a_rank_fails,
    set_step,
    wrap_in_recovery,
)
from ranks import ONLY_ON_GPU, on_ranks
from test_network import UNSHARE, has_namespaces

CYCLES = int(os.environ.get("FERRY_TEST_JOIN_CYCLES", "4"))
NETWORKS = {"node": {}, "tcp": {"transport": "libfabric:tcp", "ranks_per_node": 2}}
ON_BOTH_NETWORKS = pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)


@pytest.fixture
def start(tmp_path, gpu_environment):
    with contextlib.ExitStack() as stack:

        def start(size, device="cpu", environment=None, **options):
            return stack.enter_context(
                Group(tmp_path, size, device, gpu_environment | (environment or {}), **options)
            )

        yield start


@ON_BOTH_NETWORKS
def test_a_group_grows_into_its_places_and_replaces_a_rank(start, device, network):
    group = start(2, device, max_ranks=4, **network)
    assert group.run(read, "local_experts") == [range(3), range(3, 6)]
    group.run(serve, 1, [2, 3])
    newcomer = group.invite(3, 1)
    group.run(serve, 2, [2, 3])
    group.run(set_step, 17)
    group.include({3: newcomer})
    assert newcomer.run(read, "step") == 17
    assert newcomer.run(read, "local_experts") == range(9, 12)
    group.run(serve, 3, [2])

    # The members may also come first, and then wait for the new process to start.
    group.kill(0)
    tickets = {rank: group.members[3].run(call, "invite", rank) for rank in (0, 2)}
    group.start(call, "include", [0, 2])
    group.members |= {rank: group.new_process().start(join, ticket) for rank, ticket in tickets.items()}
    assert group.results() == [None, None, 0, 2]
    group.run(serve, 4)


@pytest.mark.timeout(400 + 10 * CYCLES)
@ON_BOTH_NETWORKS
def test_cycles_of_kill_and_rejoin_are_exact_and_leak_nothing(start, network):
    """Rank 0 lives throughout. One or two others are killed, and sometimes a successor too."""
    group, draw, pauses = start(4, **network), random.Random(20), []
    for cycle in range(-2, CYCLES):
        if cycle == 0:
            before = group.members[0].run(resources)
        victims = draw.sample(range(1, 4), draw.choice([1, 1, 2]))
        group.kill(*victims)
        if draw.random() < 0.25:
            group.invite(victims[0]).kill()
            assert all(error.ranks == victims[:1] for error in group.errors(call, "include", victims[:1]))
        newcomers = {rank: group.invite(rank, draw.choice(sorted(group.members))) for rank in victims}
        group.run(serve, cycle + 2, victims)
        pauses.append(group.include(newcomers))
        group.run(serve, cycle + 2)
    after = group.members[0].run(resources)
    print(f"descriptors, threads, windows, heap and memory: {before} before, {after} after")
    print(f"the median pause in include: {statistics.median(pauses) * 1e3:.0f} ms")
    assert after[:3] == before[:3]
    # libfabric 1.17 does not free the `fi_info` that it copies for each endpoint and connection. 2 does.
    lost = 4096 * CYCLES if network and group.members[0].run(libfabric_major) < 2 else 0
    assert after[3] - before[3] < (128 << 10) + lost
    assert after[4] - before[4] < (2 << 20) + lost


def test_a_rank_that_is_killed_in_its_calls_is_replaced(start):
    group = start(3, timeout=3, auto_exclude=True)
    group.run(set_step, 0)
    group.run(serve, 0)
    group.start(serve_until_a_rank_fails)
    group.members.pop(1).kill()
    group.results()
    group.include({1: group.invite(1)})
    group.run(serve, 1)


def test_the_group_carries_on_if_a_new_process_stalls(start):
    group = start(2, max_ranks=3, timeout=2)
    ticket = group.members[0].run(call, "invite", 2)
    newcomer = group.new_process().start(join, ticket, timeout=2000)
    group.run(await_joining, 2)
    os.kill(newcomer.process.pid, signal.SIGSTOP)
    for error in group.errors(call, "include", [2]):
        assert (error.ranks, "carries on without rank 2" in str(error)) == ([2], True)
    group.run(serve, 1, [2])
    group.run(await_joining, 2, False)
    os.kill(newcomer.process.pid, signal.SIGCONT)
    assert "the group has given up waiting for this process" in str(newcomer.error())
    newcomer.start(join, group.members[1].run(call, "invite", 2), timeout=200)
    group.run(await_joining, 2)
    group.include({2: newcomer})
    group.run(serve, 2)


def test_a_new_process_hears_that_the_group_has_ended(start):
    group = start(1, max_ranks=2, timeout=200)
    newcomer = group.invite(1)
    group.members[0].kill()
    assert "all ranks of the group have closed or died" in str(newcomer.error())


def test_a_new_process_that_dies_is_no_longer_joining_and_no_error_if_automatic(start):
    group = start(2, max_ranks=3, auto_exclude=True)
    group.invite(2).kill()
    group.run(await_joining, 2, False)
    group.run(call, "include", [2])
    group.run(serve, 1, [2])


def test_a_new_process_takes_its_share_of_a_hot_expert(start, device):
    group = start(2, device, max_ranks=3, spare_experts=1)
    group.run(serve_a_hot_expert)
    group.include({2: group.invite(2)})
    assert group.run(serve_a_hot_expert)[2] == 1


def test_recovery_takes_a_new_process_when_its_place_is_unmasked(start, device):
    group = start(2, device, max_ranks=4, auto_exclude=True, timeout=4)
    for seed in range(3):
        group.run(recover, seed, [2, 3])
    newcomer = group.invite(2)
    group.start(recover, 3, [3], unmask=2)
    assert newcomer.result() == 2
    group.members[2] = newcomer.start(recover, 3, [3])
    group.results()
    # The new process counts its calls like the others, so all repeat the same ones.
    group.members.pop(0).kill()
    group.run(recover, 4, [0, 3])


def test_recovery_refuses_a_new_process_until_it_is_included(start):
    group = start(1, max_ranks=2, auto_exclude=True)
    group.run(recover, 0, [1])
    newcomer = group.new_process()
    newcomer.run(join, group.members[0].run(call, "invite", 1), wait=False)
    assert "is excluded, so its sums would lack" in str(newcomer.start(wrap_in_recovery).error())
    newcomer.run(call, "release")
    group.start(recover, 1, [], unmask=1)
    newcomer.run(call, "include", [1])
    newcomer.run(recover, 1, [])
    group.results()


@ONLY_ON_GPU
@ON_BOTH_NETWORKS
def test_graphs_stay_valid(start, device, network):
    """They are captured while a place is empty, and meet the eager calls of the new processes."""
    group = start(3, device, max_ranks=4, **network)
    group.run(capture)
    group.run(replay, [3])
    newcomers = {}
    for rank in (3, 1):
        if rank in group.members:
            group.kill(rank)
        newcomers[rank] = group.invite(rank)
        group.include({rank: newcomers[rank]})
        for each, member in group.members.items():
            member.start(decode if each in newcomers else replay, [])
        group.results()


@pytest.mark.skipif(not has_namespaces(), reason="cannot make network namespaces")
def test_new_processes_join_from_another_host(python, tmp_path):
    assert (
        "joined" in python(str(Path(__file__).with_name("other_host.py")), tmp_path, launcher=UNSHARE).stdout
    )


def test_a_ticket_is_never_shown(start, capfd):
    group = start(1, max_ranks=2, environment={"FERRY_LOG": "debug"})
    ticket = group.members[0].run(call, "invite", 1)
    assert isinstance(ticket, str)
    assert ticket.replace("-", "").isalnum()
    texts = [repr([ticket]), repr(pickle.loads(pickle.dumps(ticket)))]
    newcomer = group.new_process()
    for given, options, message in (
        (type(ticket)(ticket[:-2]), {}, "damaged or cut short"),
        (type(ticket)(ticket + "\udc80"), {}, "damaged or cut short"),
        (type(ticket)("ferry-1-" + ticket.split("-")[2]), {}, "wire version 1,"),
        (ticket, {"device": "cuda:0"}, 'the group runs on "cpu"'),
        (ticket, {"timeout": -1}, "the timeout of join is -1; use seconds above 0"),
        (ticket, {"timeout": 0.05}, "did not include this process in time"),
        (ticket, {}, "it was used already"),
    ):
        texts.append(newcomer.run(describe_failure, given, **options))
        assert message in texts[-1]
    with pytest.raises(Failed, match="ticket is a bytes") as raised:
        newcomer.run(join_with_bytes, ticket)
    shown = "".join([*texts, str(raised.value), *capfd.readouterr()])
    token = ticket.split("-")[2][8:40]
    assert not any(token[at : at + 12] in shown for at in range(20))


@on_ranks(2, across=False)
def test_what_cannot_take_a_new_process_says_so_at_once(rank):
    with pytest.raises(ValueError, match=r"max_ranks is 1; use from the group's size, 2, to 1024"):
        rank.exchange(max_ranks=1)
    with pytest.raises(ferry_ep.Error, match="disagree on max_ranks"):
        rank.exchange(max_ranks=3 + rank.index)
    with pytest.raises(ValueError, match="with grow the ranks open larger windows through their group"):
        rank.exchange(max_ranks=3, grow=True)
    with (
        rank.exchange(grow=True) as ex,
        pytest.raises(ferry_ep.Error, match="invite cannot work, because with grow"),
    ):
        ex.invite(1)
