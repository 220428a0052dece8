"""PyTorch's training tools give a model with sharded experts the results of the unsharded one."""

import copy
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import ferry_ep.nn
from ranks import on_ranks
from training import (
    CLOSE,
    HIDDEN,
    ONLY_ON_CPU,
    TOPK,
    Net,
    adam,
    assert_same,
    assert_same_gradients,
    mean_loss,
    own_loss,
    tokens,
    train,
    train_reference,
    unsharded,
)

# On four ranks, 5 experts are 2, 2, 1 and none.
EXPERTS = 5


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))


@pytest.mark.parametrize("each_time", [False, True], ids=["after the last", "after each"])
@on_ranks(4, across=False)
def test_accumulation(rank, each_time):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        reference = unsharded(model)
        for set_to_none in (True, False, True):
            for step in range(4):
                own_loss(rank, model, step).backward()
                mean_loss(rank, reference, step).backward()
                if each_time:
                    ferry_ep.nn.average_gradients(model)
            ferry_ep.nn.average_gradients(model)
            assert_same_gradients(model, reference, ex)
            model.zero_grad(set_to_none)
            reference.zero_grad()


@pytest.mark.parametrize("given", ["default group", "mesh", "expert dimension", "expert group"])
@on_ranks(4, across=False)
def test_replicas_are_averaged(rank, given):
    mesh = grid()
    group = {"mesh": mesh, "expert dimension": mesh["ep"], "expert group": mesh.get_group("ep")}.get(given)
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=group or mesh) as ex:
        model = Net(ex)
        reference = unsharded(model, mesh.get_group("ep"))
        train(rank, model, adam(model), range(2), group)
        train_reference(rank, reference, adam(reference), range(2))
        assert_same(model, reference, ex)


@pytest.mark.parametrize("seeds_differ", [True, False], ids=["other weights", "find_replicas=False"])
@on_ranks(4, across=False)
def test_separate_models_stay_separate(rank, seeds_differ):
    group, pair = grid().get_group("ep"), rank.index // 2
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=group) as ex:
        model = Net(ex, seed=pair * seeds_differ)
        reference = unsharded(model, group)
        own_loss(rank, model).backward()
        ferry_ep.nn.average_gradients(model, group, find_replicas=seeds_differ)
    (sum(reference(tokens(rank, 2 * pair + index)) for index in range(2)) / 2).backward()
    assert_same_gradients(model, reference, ex)


@on_ranks(4, across=False)
def test_a_search_for_replicas_times_out_on_idle_ranks(rank):
    group = grid().get_group("ep")
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=group) as ex:
        model = Net(ex)
        model.layers[0].experts._sharding.timeout = 0.2
        if rank.index < 2:
            with pytest.raises(ferry_ep.Error, match="pass find_replicas=False"):
                ferry_ep.nn.average_gradients(model, group)
        dist.barrier()


@on_ranks(4, across=False)
def test_gradients_travel_in_buckets_and_unused_ones_stay_missing(rank):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex, torch.device(rank.device):
        model = Net(ex)
        model.unused = torch.nn.Parameter(torch.ones(3))
        model.table = torch.nn.Embedding(4, 2, sparse=True)
        model.many = torch.nn.ParameterList(torch.ones(10, 10).T for _ in range(50))
        loss = own_loss(rank, model) + rank.index * sum(each.sum() for each in model.many)
        (loss + model.table(torch.tensor([rank.index])).sum() if rank.index else loss).backward()
    for size, collectives in [(32 << 20, 3), (1000, 21)]:
        with (
            mock.patch("ferry_ep.nn._averaging._BUCKET_BYTES", size),
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        ):
            ferry_ep.nn.average_gradients(model)
        assert all_reduce.call_count == collectives
        assert model.unused.grad is None
        assert all(each.grad.eq(1.5).all() for each in model.many)
        assert model.table.weight.grad.to_dense()[:, 0].tolist() == [0, 0.25, 0.25, 0.25]


@on_ranks(4, across=False)
def test_copies_that_differ_are_named(rank):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        with pytest.raises(
            ferry_ep.Error, match=r"model.first.weight differs between the ranks \[0, 1, 2, 3\]"
        ):
            ferry_ep.nn.average_gradients(Net(ex, seed=rank.index))

        model = Net(ex)
        train(rank, model, torch.optim.SGD(model.layers[1].parameters(), 0.2 if rank.index else 0.1), [0])
        with pytest.raises(ferry_ep.Error, match=r"model.layers.1.router.weight differs"):
            ferry_ep.nn.average_gradients(model)

        model = Net(ex)
        model.first.bias.requires_grad_(rank.index != 2)
        with pytest.raises(ferry_ep.Error, match=r"model.first.bias is frozen on some ranks only"):
            ferry_ep.nn.average_gradients(model)


CLIPS = {
    "ferry": ferry_ep.nn.clip_grad_norm_,
    "torch": lambda model, *rest: torch.nn.utils.clip_grad_norm_(model.parameters(), *rest),
    "foreach": lambda model, *rest: torch.nn.utils.clip_grad_norm_(model.parameters(), *rest, foreach=True),
}


@pytest.mark.parametrize("clip", CLIPS)
@on_ranks(4, across=False)
def test_clipping_takes_the_norm_of_the_whole_model(rank, clip):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        reference = unsharded(model)
        for order in (2, 1, float("inf")):
            own_loss(rank, model).backward()
            ferry_ep.nn.average_gradients(model)
            mean_loss(rank, reference).backward()
            want = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01, order)
            assert want > 0.01
            torch.testing.assert_close(CLIPS[clip](model, 0.01, order), want, **CLOSE)
            assert_same_gradients(model, reference, ex)
    if rank.index == 0:  # One rank can still look at its own gradients.
        gradient = model.layers[0].experts.down_proj.grad
        assert type(copy.deepcopy(gradient)) is type(gradient * 2) is torch.Tensor
        assert torch.linalg.vector_norm(gradient).item() == pytest.approx(gradient.norm().item())


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(4, across=False)
def test_all_ranks_skip_the_step_in_which_one_expert_overflows(rank, fused):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        reference = unsharded(model)
        optimiser, scaler = adam(model, fused=fused), torch.amp.GradScaler(rank.device.type, init_scale=1024)
        for step in range(3):
            scaler.scale(own_loss(rank, model, step)).backward()
            if (step, rank.index) == (1, 2):
                model.layers[1].experts.down_proj.grad[0, 0, 0] = float("inf")
            ferry_ep.nn.average_gradients(model)
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
    assert scaler.get_scale() == 512
    train_reference(rank, reference, adam(reference), [0, 2])
    assert_same(model, reference, ex)


def check_wrapped(rank, wrapped, model, reference, ex, **options):
    """Accumulates, scales, clips and steps with torch's own tools alone."""
    optimiser, plain = adam(wrapped, **options), adam(reference)
    scaler = torch.amp.GradScaler(rank.device.type, init_scale=4)
    for step in (0, 2):
        for part in (step, step + 1):
            scaler.scale(own_loss(rank, wrapped, part)).backward()
            mean_loss(rank, reference, part).backward()
        scaler.unscale_(optimiser)
        got, want = (torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (wrapped, reference))
        torch.testing.assert_close(got, want, **CLOSE)
        scaler.step(optimiser)
        scaler.update()
        plain.step()
        optimiser.zero_grad()
        plain.zero_grad()
    assert len(optimiser.param_groups) == 1
    assert_same(model, reference, ex)


@pytest.mark.parametrize("replicas", [1, 2])
@on_ranks(4, across=False)
def test_distributed_data_parallel(rank, replicas):
    group = grid().get_group("ep") if replicas == 2 else None
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=group) as ex:
        reference = unsharded(Net(ex), group)
        model = Net(ex, seed=rank.index // 2 * (replicas - 1))  # The wrapper copies the first replica.
        wrapped = DistributedDataParallel(model)
        check_wrapped(rank, wrapped, model, reference, ex)
        copied = copy.deepcopy(wrapped)
        check_wrapped(rank, copied, copied.module, reference, ex)


@on_ranks(4, across=False)
def test_replicate(rank):
    from torch.distributed._composable import replicate

    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        check_wrapped(rank, replicate(model), model, unsharded(Net(ex)), ex)


@ONLY_ON_CPU
@pytest.mark.parametrize(
    ("replicas", "options"),
    [(1, {"foreach": True}), (2, {"fused": True})],
    ids=["foreach", "replicas, fused"],
)
@on_ranks(4, across=False)
def test_fully_shard(rank, replicas, options):
    from torch.distributed.fsdp import fully_shard

    group, mesh = (
        grid().get_group("ep") if replicas == 2 else None,
        dist.DeviceMesh.from_group(dist.group.WORLD, "cpu"),
    )
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=group) as ex:
        model = Net(ex)
        reference = unsharded(model, group)
        for module in (model.layers[0].experts, *model.layers, model):
            fully_shard(module, mesh=mesh)
        check_wrapped(rank, model, model, reference, ex, **options)


@ONLY_ON_CPU
@on_ranks(4, across=False)
def test_fully_shard_with_mixed_precision(rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        want = own_loss(rank, model)
        fully_shard(
            model,
            mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cpu"),
            mp_policy=MixedPrecisionPolicy(torch.bfloat16),
        )
        got = own_loss(rank, model)
        got.backward()
    assert (got.dtype, model.layers[0].experts.down_proj.grad.dtype) == (torch.bfloat16, torch.float32)
    assert got.item() == pytest.approx(want.item(), rel=0.05)


@on_ranks(4, across=False)
def test_a_deep_copy_shares_the_exchange_and_trains_by_itself(rank):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        train(rank, model, adam(model), [0])
        copied, before, reference = copy.deepcopy(model), unsharded(model), unsharded(model)
        assert copied.layers[0].experts.exchange is ex
        train(rank, copied, adam(copied), [1, 2])
    train_reference(rank, reference, adam(reference), [1, 2])
    assert_same(copied, reference, ex)
    assert_same(model, before, ex)


@on_ranks(4, across=False)
def test_an_exchange_from_a_communicator_takes_the_group_that_averages(rank):
    def allgather(mine):
        everyone = [None] * rank.size
        dist.all_gather_object(everyone, mine)
        return everyone

    communicator = types.SimpleNamespace(
        Get_rank=dist.get_rank, Get_size=dist.get_world_size, allgather=allgather
    )
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=communicator) as ex:
        model = Net(ex)
        reference = unsharded(model)
        own_loss(rank, model).backward()
    with pytest.raises(ValueError, match=r"needs the experts' torch\.distributed group"):
        CLIPS["torch"](model, 0.01)
    ferry_ep.nn.average_gradients(model)
    mean_loss(rank, reference).backward()
    torch.testing.assert_close(*(CLIPS["torch"](each, 0.01) for each in (model, reference)), **CLOSE)
    assert_same_gradients(model.double(), reference.double(), ex)


@on_ranks(4, across=False)
def test_what_cannot_work_is_refused(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh = grid()
    with pytest.raises(ValueError, match='name the one that divides the experts "ep"'):
        rank.exchange(group=init_device_mesh("cpu", (2, 2)))
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=mesh) as ex:
        model = Net(ex)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        only_experts = Net(ex).layers[0]
        only_experts.router.requires_grad_(False)
        for call, message in [
            (zero.step, "ZeroRedundancyOptimizer, which would mix"),
            (lambda: FullyShardedDataParallel(Net(ex), device_id=rank.device), "pass it to .*fully_shard"),
            (lambda: DistributedDataParallel(only_experts), "trains only its experts"),
            (lambda: ferry_ep.nn.average_gradients(model, mesh["dp"]), "pass a group that includes those"),
            (lambda: ferry_ep.nn.average_gradients(model, find_replicas=1), "find_replicas is 1"),
            (lambda: ferry_ep.nn.clip_grad_norm_(model.parameters(), 1), "not its parameters"),
            (lambda: ferry_ep.nn.clip_grad_norm_(model, -1), "max_norm is -1"),
            (lambda: ferry_ep.nn.clip_grad_norm_(model, 1, "2"), "norm_type is '2'"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()


@on_ranks(4, across=False)
def test_distributed_data_parallel_names_copies_that_come_to_differ(rank):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    def steps(wrapped, count, after_backward=lambda: None):
        optimiser = torch.optim.SGD(wrapped.parameters(), 0.1)
        for step in range(count):
            optimiser.zero_grad()
            own_loss(rank, wrapped, step).backward()
            after_backward()
            optimiser.step()

    def clip_copies():
        gradients = [parameter.grad.detach() for parameter in model.parameters()]
        torch._foreach_div_(gradients, torch.stack([each.norm() for each in gradients]).norm().item())

    mesh = grid()
    replicas = mesh.get_group("dp")
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=mesh) as ex:
        model = Net(ex)
        with pytest.raises(ferry_ep.Error, match=r"model.first.weight differs .* not copies of them"):
            steps(DistributedDataParallel(model), 2, clip_copies)
        with pytest.raises(ferry_ep.Error, match=r"model.first.weight differs .* averages only over"):
            steps(DistributedDataParallel(Net(ex), process_group=replicas), 2)

        # The same group is right if the program averages over the exchange itself.
        model = Net(ex)
        reference = unsharded(model, mesh.get_group("ep"))
        wrapped = DistributedDataParallel(model, process_group=replicas)
        steps(wrapped, 2, lambda: ferry_ep.nn.average_gradients(model, mesh["ep"], find_replicas=False))
        train_reference(rank, reference, torch.optim.SGD(reference.parameters(), 0.1), range(2))
        with pytest.raises(ValueError, match="would mix different experts"):
            PeriodicModelAverager(2).average_parameters(model.parameters())
        PeriodicModelAverager(2, process_group=replicas).average_parameters(model.parameters())
        assert_same(model, reference, ex)

        with mock.patch("ferry_ep.nn._copies.compare") as compare:
            steps(DistributedDataParallel(Net(ex)), 7)
        assert compare.call_count == 3


@ONLY_ON_CPU
@on_ranks(4, across=False)
def test_fully_shard_over_the_replicas_alone_is_an_error(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = grid()
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=mesh) as ex:
        model = fully_shard(Net(ex), mesh=mesh["dp"])
        own_loss(rank, model).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        with pytest.raises(ferry_ep.Error, match=r"differs .* fully_shard averages only over"):
            own_loss(rank, model, 1)


@ONLY_ON_CPU
@on_ranks(4, across=False)
def test_the_experts_follow_the_divide_factor_of_fully_shard(rank):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    if not hasattr(FSDPModule, "set_force_sum_reduction_for_comms"):
        return  # Gloo has no other way to apply a factor.
    for group in (None, grid().get_group("ep")):
        with rank.exchange(EXPERTS, HIDDEN, TOPK, group=group) as ex:
            model = Net(ex)
            reference = unsharded(model, group)
            fully_shard(model, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cpu"))
            model.set_force_sum_reduction_for_comms(True)
            for factor in (1.0, 8.0):
                model.set_gradient_divide_factor(factor)
                own_loss(rank, model).backward()
                (mean_loss(rank, reference) * rank.size / factor).backward()
                assert_same_gradients(model, reference, ex)
