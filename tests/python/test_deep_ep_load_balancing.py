"""`EPBuffer`'s redundant experts."""

import pytest
import torch

import deep_ep
from dropin import on_drop_in, refused, replayable, treacherous, world
from reference import assert_bits

LOCAL, SLOTS = 3, 2


def buffer_with(plan):
    return deep_ep.EPBuffer(world(), 0, lb_allocation_plan_or_num_bytes=plan, explicitly_destroy=True)


def node_of(rank):
    first = rank.index // rank.per_node * rank.per_node
    return list(range(first, min(first + rank.per_node, rank.size)))


def mapping_for(ranks, seed):
    """The first has an empty slot, and one expert in the slots of all ranks, its owner too."""
    random = torch.Generator().manual_seed(seed)
    mapping = torch.randint(-1, ranks * LOCAL, (ranks, SLOTS), generator=random).int()
    if seed == 0:
        mapping[:, 0], mapping[0, 1] = 1, -1
    return mapping


def rows_of(source, rows, length):
    return treacherous((rows, length), 10 * source + rows)


# One token of odd bytes, several tokens, and several with padding.
@pytest.mark.parametrize("length", [7, 3 * 4096, 10007])
@on_drop_in(3)
def test_slots_get_their_experts_weights_and_give_back_their_gradients(rank, length):
    plan, node = deep_ep.BufferAllocator(), node_of(rank)
    slots, bytes_slots = (
        plan.allocate((SLOTS, length), torch.bfloat16),
        plan.allocate((SLOTS, 5), torch.uint8),
    )
    slot_grads = plan.allocate((SLOTS, length), torch.float32)
    buffer = buffer_with(plan)
    assert (buffer.num_lb_bytes, slots.device) == (6 << 20, rank.device)
    assert slots.data_ptr() == buffer.runtime.lb_storage.data_ptr()
    all_weights = torch.cat([rows_of(source, LOCAL, length) for source in node])
    all_bytes = torch.arange(len(node) * LOCAL * 5, dtype=torch.uint8).view(-1, 5)
    here = node.index(rank.index)
    weights, own_bytes = (each.chunk(len(node))[here].to(rank.device) for each in (all_weights, all_bytes))
    slot_grads.copy_(rows_of(rank.index, SLOTS, length))
    given = mapping_for(len(node), 0).to(rank.device)

    def queue():
        grads = weights.float()
        targets, sources = [slots.fill_(9), bytes_slots.fill_(99)], [weights[:, None], own_bytes]
        buffer.lb_prefetch_weights(targets, sources, given).current_stream_wait()
        buffer.lb_reduce_grads(slot_grads, grads, given, previous_event=buffer.capture()).wait()
        return grads

    replay = replayable(rank, queue)
    for seed in range(2 + node[0]):  # Nodes may differ in their calls.
        mapping = mapping_for(len(node), seed)
        given.copy_(mapping)
        grads, own = replay(), mapping[here].long()
        assert_bits(slots, all_weights[own].where(own[:, None] >= 0, 9))
        assert_bits(bytes_slots, all_bytes[own].where(own[:, None] >= 0, 99))
        want = all_weights.float()
        for source, experts in zip(node, mapping.long(), strict=True):
            for expert in set(experts.tolist()) - {-1}:
                want[expert] += sum(rows_of(source, SLOTS, length).float()[experts == expert])
        assert_bits(grads, want.chunk(len(node))[here])
    assert buffer._node_exchange.stats()["host_waits"] == 0
    buffer.destroy()


@pytest.mark.parametrize("name", ["lb_prefetch_weights", "lb_reduce_grads"])
@on_drop_in(2, across=False)
def test_the_ranks_must_pass_one_mapping(rank, name):
    plan = deep_ep.BufferAllocator()
    slots = plan.allocate((SLOTS, 8), torch.float32)
    buffer, weights = buffer_with(plan), torch.ones(LOCAL, 8, device=rank.device)
    mapping = torch.tensor([[-1, -1], [[0, 1], [1, 0]][rank.index]], dtype=torch.int32, device=rank.device)
    with pytest.raises(RuntimeError, match="different call: the checksum of the mapping"):  # noqa: PT012
        getattr(buffer, name)(slots, weights, mapping).wait()
        buffer.runtime.synchronize()
    buffer.destroy()


@on_drop_in(1)
def test_bad_load_balancing_arguments_are_named(rank):
    plan = deep_ep.BufferAllocator()
    slots = plan.allocate((SLOTS, 8), torch.float32)
    buffer, weights = buffer_with(plan), torch.ones(LOCAL, 8, device=rank.device)
    mapping = torch.tensor([[2, LOCAL]], dtype=torch.int32, device=rank.device)
    assert buffer.lb_get_theoretical_num_sms() % 2 == 0 < buffer.lb_get_theoretical_num_sms()
    prefetch, reduce = buffer.lb_prefetch_weights, buffer.lb_reduce_grads
    refused(
        {
            "has its memory already": lambda: plan.allocate((1,), torch.uint8),
            "make a new BufferAllocator": lambda: buffer_with(plan),
            "lb_allocation_plan_or_num_bytes is 0": lambda: buffer_with(0).lb_reduce_grads(
                slots, weights, mapping
            ),
            "redundancy_mapping has dtype torch.int64": lambda: prefetch(slots, weights, mapping.long()),
            r"redundancy_mapping has shape \[2, 2\]": lambda: reduce(slots, weights, mapping.repeat(2, 1)),
            "expert_weights has 2 tensors": lambda: prefetch(slots, [weights, weights], mapping),
            "pass 2 slots of 16 bytes": lambda: prefetch(slots, weights.half(), mapping),
            "the number of local experts": lambda: prefetch([slots] * 2, [weights, weights[1:]], mapping),
            "expert_grads has dtype torch.float16": lambda: reduce(slots, weights.half(), mapping),
            "redundant_expert_grads has shape": lambda: reduce(slots[:1], weights, mapping),
        }
    )
    prefetch(slots, weights, mapping).wait()
    assert slots[:, 0].tolist() == [1, 0]  # An id that is no expert's leaves its slot empty.
