"""Sends between pipeline stages, through `ElasticBuffer` and `PPBuffer`."""

import pytest
import torch
import torch.distributed as dist

import deep_ep
from dropin import elastic, on_drop_in, refused, world
from reference import assert_bits

MAX_BYTES = 8 << 20


def message(source, target, number, length=1000):
    return torch.arange(length, dtype=torch.int32) + 1000 * (100 * source + 10 * target + number)


def calls_of(kind, in_flight, **options):
    if kind == "PPBuffer":
        buffer = deep_ep.PPBuffer(world(), MAX_BYTES, in_flight, **options)
        return buffer, buffer.send, buffer.recv
    buffer = elastic(**options)
    buffer.pp_set_config(MAX_BYTES, in_flight)
    return buffer, buffer.pp_send, buffer.pp_recv


def send_all_before_any_receive(rank, kind):
    _, send, recv = calls_of(kind, 2)
    neighbours = {(rank.index + step) % rank.size for step in (1, -1)}
    for length in (1000, MAX_BYTES // 4, 1):
        for peer in neighbours:
            for number in range(2):
                x = message(rank.index, peer, number, length).to(rank.device)
                send(x, peer)
                x.zero_()
        rank.wait_for_device()
        dist.barrier()
        for peer in neighbours:
            for number in range(2):
                out = torch.empty(length, dtype=torch.int32, device=rank.device)
                recv(out, peer)
                assert_bits(out, message(peer, rank.index, number, length))


@pytest.mark.parametrize("kind", ["ElasticBuffer", "PPBuffer"])
@on_drop_in(3, across=False)
def test_sends_do_not_wait_for_their_receives(rank, kind):
    send_all_before_any_receive(rank, kind)


@on_drop_in(2, across=False)
def test_both_neighbours_may_be_one_rank(rank):
    send_all_before_any_receive(rank, "PPBuffer")


@on_drop_in(1)
def test_a_ring_of_one_rank_sends_to_itself(rank):
    send_all_before_any_receive(rank, "PPBuffer")


@on_drop_in(3, across=False)
def test_a_sender_may_run_ahead_and_drop_its_buffer(rank):
    buffer, send, recv = calls_of("PPBuffer", 2)
    length = MAX_BYTES // 4
    for number in range(7 if rank.index == 0 else 0):
        send(message(0, 1, number, length).to(rank.device), 1)
    if rank.index == 1:  # Rank 2 takes no part.
        out = torch.empty(length, dtype=torch.int32, device=rank.device)
        for number in range(7):
            rank.delay(0.01)
            recv(out, 0)
            assert_bits(out, message(0, 1, number, length))
        with pytest.raises(RuntimeError, match="receiving from rank 0 failed"):
            recv(out, 0)
    del buffer, send, recv
    dist.barrier()


@on_drop_in(2, across=False)
def test_a_silent_neighbour_is_named_after_the_timeout(rank):
    _, _, recv = calls_of("PPBuffer", 1, num_gpu_timeout_secs=2)
    if rank.index == 0:
        with pytest.raises(RuntimeError, match="receiving from rank 1") as caught:
            recv(torch.empty(4, device=rank.device), 1)
        assert caught.value.ranks == [1]
    dist.barrier()


@on_drop_in(2, across=False)
def test_bad_pipeline_arguments_are_named_and_lose_nothing(rank):
    buffer, peer = elastic(explicitly_destroy=True), 1 - rank.index
    x = torch.full((4, 4), float(rank.index), device=rank.device)
    assert buffer.get_pp_buffer_size_hint((1 << 20) + 1, 2) == 10 << 20
    refused({"call pp_set_config first": lambda: buffer.pp_send(x, peer)})
    with pytest.raises(RuntimeError, match="disagree on num_max_inflight_tensors"):
        buffer.pp_set_config(64, 1 + rank.index)
    buffer.pp_set_config(32, 1)
    refused({"t has 64 bytes, but num_max_tensor_bytes is 32": lambda: buffer.pp_send(x, peer)})
    buffer.pp_set_config(64, 1)
    buffer.pp_send(x[:2], peer)
    refused(
        {
            f"use a neighbour: {peer}": lambda: buffer.pp_send(x, rank.index),
            "t has strides": lambda: buffer.pp_recv(x.T, peer),
            f"has 64 bytes, but rank {peer} sent 32": lambda: buffer.pp_recv(x, peer),
            "num_max_inflight_tensors is 0": lambda: buffer.pp_set_config(64, 0),
        }
    )
    buffer.pp_recv(x[2:], peer)
    assert x[:, 0].tolist() == [rank.index] * 2 + [peer] * 2
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.pp_send(x, peer)
