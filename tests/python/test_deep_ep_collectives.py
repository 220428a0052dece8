"""All-gather sessions, and the collectives of `BucketBuffer`."""

import pytest
import torch
import torch.distributed as dist

import deep_ep
from dropin import elastic, on_drop_in, refused, replayable, treacherous, world
from reference import assert_bits

MIB = 1 << 20


def values(source, shape, dtype):
    random = torch.Generator().manual_seed(source)
    return torch.randint(0, 100, shape, generator=random).to(dtype)


@on_drop_in(3)
def test_a_session_gathers_tensors_of_any_shape_and_type(rank):
    buffer = elastic()
    buffer.agrs_set_config(MIB, 3)
    # The third is several tokens, and the fourth, whose size is a prime, also has padding.
    forms = [((3, 5), torch.bfloat16), ((), torch.int64), ((96, 128), torch.float32), ((40009,), torch.uint8)]
    forms.append(((0, 4), torch.float16))
    mine = [values(rank.index, *form).to(rank.device) for form in forms]
    wants = [torch.stack([values(source, *form) for source in range(3)]) for form in forms]
    for _ in range(2):
        with buffer.agrs_new_session():
            first, wait_for_first = buffer.all_gather(mine[0])
            *others, wait_for_others = buffer.all_gather(mine[1:])
            in_place = buffer.agrs_get_inplace_tensor(((3, 5), (2,)), torch.bfloat16)
            assert [each.shape for each in in_place] == [(3, 5), (2,)]
            rank.delay(0.005)
            last, wait_for_last = buffer.all_gather(in_place[0].copy_(mine[0]))
            for wait in (wait_for_last, wait_for_first, wait_for_others):
                wait()
            for got, want in zip((first, *others, last), (*wants, wants[0]), strict=True):
                assert_bits(got, want)
    assert buffer.runtime.stats()["host_waits"] == 0


@on_drop_in(2, across=False)
def test_a_session_refuses_what_upstream_does(rank):
    buffer, x = elastic(), torch.ones(4, 3, device=rank.device)
    size = buffer.get_agrs_num_max_session_bytes(world(), ((4, 3), (1,)), torch.float32)
    assert (size, buffer.get_agrs_buffer_size_hint(world(), size)) == (96 + 32, 2 * MIB)
    with buffer.agrs_new_session():
        refused({"call agrs_set_config first": lambda: buffer.all_gather(x)})
    buffer.agrs_set_config(size, 2)
    with buffer.agrs_new_session(enabled=False):
        refused({"no session is open": lambda: buffer.all_gather(x)})
    with buffer.agrs_new_session():
        gathered, wait = buffer.all_gather(x)
        refused(
            {
                "a session is open already": buffer.create_agrs_session,
                "would hold 192 bytes, but num_max_session_bytes is 128": lambda: buffer.all_gather(x),
                "would hold 160": lambda: buffer.agrs_get_inplace_tensor((8,), torch.float32),
                "t has strides": lambda: buffer.all_gather(x.T),
                "t is empty": lambda: buffer.all_gather([]),
            }
        )
        buffer.all_gather(x[0])[1]()
        refused({"num_max_all_gathers_per_session is 2": lambda: buffer.all_gather(x[:0])})
        wait()
    assert_bits(gathered, torch.ones(2, 4, 3))
    refused({"has ended": wait, "no session is open": buffer.destroy_agrs_session})


def addends(source, length):
    return treacherous((length,), source).float()


def sum_by_node(rank, terms):
    nodes = [sum(terms[first : first + rank.per_node]) for first in range(0, rank.size, rank.per_node)]
    return sum(nodes)


@pytest.mark.parametrize("shard", [8, 4099])
@on_drop_in(3)
def test_buckets_are_reduced_and_gathered_in_place(rank, shard):
    plan = deep_ep.BufferAllocator()
    grads, other, weights = (plan.allocate((3, shard), each) for each in [torch.float32] * 2 + [torch.int16])
    buffer = deep_ep.BucketBuffer(world(), plan, explicitly_destroy=True)
    mine = addends(rank.index, 3 * shard).view(3, shard).to(rank.device)
    sums = sum_by_node(rank, [addends(source, 3 * shard) for source in range(3)])

    def queue():
        weights[rank.index] = rank.index + 1
        events = [
            buffer.reduce_scatter(grads.copy_(mine), scale=0.5),
            buffer.all_reduce([other.copy_(mine)]),
            buffer.all_gather(weights[rank.index]),
        ]
        return [event.wait() for event in events]

    own, (whole,), gathered = replayable(rank, queue)()
    assert_bits(own, sums.view(3, -1)[rank.index] / 2)
    assert_bits(whole, sums)
    assert_bits(gathered, torch.arange(1, 4).short().repeat_interleave(shard))
    places = grads[rank.index], other, weights
    assert [each.data_ptr() for each in (own, whole, gathered)] == [each.data_ptr() for each in places]
    buffer.destroy()


@on_drop_in(3, across=False)
def test_a_bucket_session_takes_any_tensor_and_group(rank):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2])]
    group, members = (pairs[0], [0, 1]) if rank.index < 2 else (pairs[1], [2])
    buffer = deep_ep.BucketBuffer([world(), group], 2 * MIB)
    x = torch.full((2, 3), rank.index + 1.0, device=rank.device)
    refused(
        {
            "pass it within a session": lambda: buffer.all_reduce(x, group=group),
            "pass one of the buffer's 2 groups": lambda: buffer.all_reduce(x),
        }
    )
    with buffer.session():
        source, out = x.clone(), torch.zeros(3, 2, device=rank.device)
        event = buffer.all_reduce(source.T, group=group, dsts=out)
        source.zero_()
        assert not out.any()
        assert event.wait() is out
        assert_bits(out, torch.full((3, 2), sum(members) + len(members) + 0.0))
    with buffer.session() as session:
        gathered = session.allocate((3, 6), group=world())
        assert gathered.data_ptr() == buffer.storage.data_ptr()
        buffer.all_gather(x, gathered, world()).wait()
        assert_bits(gathered, torch.arange(1.0, 4)[:, None].repeat(1, 6))
        assert_bits(buffer.reduce_scatter(x, group=world()).wait(), torch.full((2,), 6.0))
        refused(
            {
                "a session is open already": buffer.session().__enter__,
                "would hold": lambda: session.allocate((MIB,)),
                "positive multiple of 3": lambda: buffer.all_reduce(x[:, 0], group=world()),
                "srcs has dtype torch.bfloat16": lambda: buffer.all_reduce(x.bfloat16(), group=world()),
                "dsts has a tensor of 24 bytes; pass 72": lambda: buffer.all_gather(x, x, world()),
            }
        )
    buffer.barrier(group=group)
    dist.destroy_process_group(group)
