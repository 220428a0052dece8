"""Sends between pipeline stages, through `ElasticBuffer` and `PPBuffer`."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
from deep_ep import _pipeline
from deep_ep._arguments import public_call
from dropin import as_if_capturing, elastic, on_drop_in, refused, replayable, world
from ranks import ONLY_ON_GPU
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


def with_workers(in_flight, **options):
    """On CPU too, the calls pass through the threads that serve a GPU's streams."""
    with mock.patch.object(_pipeline, "has_streams", return_value=True):
        return calls_of("PPBuffer", in_flight, **options)


def to_the_end(rank, buffer, call):
    """On a GPU the call only queues its work, and a later one raises the failure."""
    call()
    rank.wait_for_device()
    buffer._ring.check()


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
            to_the_end(rank, buffer, functools.partial(recv, out, 0))
    del buffer, send, recv
    dist.barrier()


@on_drop_in(2, across=False)
def test_neighbours_that_close_together_do_not_wait_for_the_timeout(rank):
    buffer = elastic(num_gpu_timeout_secs=1000)  # No run of the test could wait for it.
    peer, out = 1 - rank.index, torch.empty(8, dtype=torch.int32, device=rank.device)
    for number in range(25):
        buffer.pp_set_config(32 * (number + 1), 1)  # It closes the links of the last limits.
        buffer.pp_send(message(rank.index, peer, number, 8).to(rank.device), peer)
        buffer.pp_recv(out, peer)
        assert_bits(out, message(peer, rank.index, number, 8))


@on_drop_in(2, across=False)
def test_a_silent_neighbour_is_named_after_the_timeout(rank):
    buffer, _, recv = calls_of("PPBuffer", 1, num_gpu_timeout_secs=2)
    if rank.index == 0:
        with pytest.raises(RuntimeError, match="receiving from rank 1") as caught:
            to_the_end(rank, buffer, lambda: recv(torch.empty(4, device=rank.device), 1))
        assert caught.value.ranks == [1]
    dist.barrier()


@on_drop_in(2, across=False)
def test_a_graph_holds_sends_and_receives(rank):
    buffer, send, recv = with_workers(2, explicitly_destroy=True)
    peer, x = 1 - rank.index, torch.zeros(1000, dtype=torch.int32, device=rank.device)
    outs = torch.empty(1000, dtype=torch.int32, device=rank.device), x.new_empty(8)

    def queue():
        send(x, peer)
        send(x[:8], peer)
        for out in outs:
            recv(out, peer)

    replay = replayable(rank, queue)
    for number in range(3):
        x.copy_(message(rank.index, peer, number))
        with as_if_capturing(rank):
            replay()
        for out in outs:
            assert_bits(out, message(peer, rank.index, number, len(out)))
    buffer.destroy()


@pytest.mark.parametrize("next_call", ["send", "destroy"])
@on_drop_in(2, across=False)
def test_a_queued_receive_that_fails_gives_nan_and_the_next_call_raises(rank, next_call):
    buffer, send, recv = with_workers(1, explicitly_destroy=True)
    out = torch.zeros(4, device=rank.device)
    if rank.index == 0:
        recv(out, 1)
        assert out.isnan().all()
        with pytest.raises(RuntimeError, match="receiving from rank 1 failed") as caught:
            send(out, 1) if next_call == "send" else buffer.destroy()
        assert caught.value.ranks == [1]
    buffer.destroy()


@ONLY_ON_GPU
@on_drop_in(2, across=False)
def test_a_receive_may_be_queued_before_the_send_that_it_waits_for(rank):
    _, send, recv = calls_of("PPBuffer", 1)
    peer, x = 1 - rank.index, message(rank.index, 1 - rank.index, 0).to(rank.device)
    out, streams = torch.empty_like(x), [rank.new_stream() for _ in range(2)]
    with streams[0]:
        recv(out, peer)
    dist.barrier()
    with streams[1]:
        send(x, peer)
    rank.wait_for_device()
    assert_bits(out, message(peer, rank.index, 0))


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
            f"has 64 bytes, but rank {peer} sent 32": lambda: public_call(to_the_end)(
                rank, buffer, lambda: buffer.pp_recv(x.clone(), peer)
            ),
            "num_max_inflight_tensors is 0": lambda: buffer.pp_set_config(64, 0),
        }
    )
    buffer.pp_recv(x[2:], peer)
    assert x[:, 0].tolist() == [rank.index] * 2 + [peer] * 2
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.pp_send(x, peer)


@on_drop_in(3, across=False)
def test_new_limits_are_refused_while_a_tensor_is_in_flight(rank):
    buffer, send, recv = calls_of("ElasticBuffer", 1)
    x = message(0, 1, 0).to(rank.device)
    if rank.index == 0:
        send(x, 1)
    refused({"has 1 tensor": lambda: buffer.pp_set_config(MAX_BYTES, 2)})
    buffer.pp_set_config(MAX_BYTES, 1)
    if rank.index == 1:
        recv(x.zero_(), 0)
        assert_bits(x, message(0, 1, 0))
    buffer.pp_set_config(MAX_BYTES, 2)


@on_drop_in(2, across=False)
def test_setting_the_limits_again_replaces_a_link_that_failed(rank):
    buffer, send, recv = calls_of("ElasticBuffer", 1)
    peer, out = 1 - rank.index, torch.empty(1000, dtype=torch.int32, device=rank.device)
    if rank.index == 0:
        with (
            mock.patch.object(_pipeline._Message, "wait", side_effect=RuntimeError("timed out")),
            pytest.raises(RuntimeError, match="receiving from rank 1 failed"),
        ):
            to_the_end(rank, buffer, lambda: recv(out, peer))
    else:
        send(message(1, 0, 0).to(rank.device), peer)  # The late tensor must not reach the next receive.
    buffer.pp_set_config(MAX_BYTES, 1)
    send(message(rank.index, peer, 1).to(rank.device), peer)
    recv(out, peer)
    assert_bits(out, message(peer, rank.index, 1))
