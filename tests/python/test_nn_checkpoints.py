"""Checkpoints of a model with sharded experts hold all of it, and load on the right ranks only."""

import io
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferry_ep.nn
from ferry_ep.nn._sharding import Sharding
from ranks import on_ranks
from training import HIDDEN, TOPK, Net, adam, assert_same, train, train_reference, unsharded

EXPERTS = 5
# Written by format_1/write.py with the first release, on two ranks.
FORMAT_1 = Path(__file__).parent / "format_1"


def pairs():
    return dist.new_subgroups(2)[0]


def serialised(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def save(folder, model, optimiser):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict

    weights, state = get_state_dict(model, optimiser)
    checkpoint.save({"model": weights, "optimiser": state}, checkpoint_id=folder)


def load(folder, model, optimiser):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    weights, state = get_state_dict(model, optimiser)
    checkpoint.load({"model": weights, "optimiser": state}, checkpoint_id=folder)
    set_state_dict(model, optimiser, model_state_dict=weights, optim_state_dict=state)


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4), (4, 1)])
@on_ranks(4, across=False)
def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(rank, before, after, tmp_path):
    groups = {size: dist.new_subgroups(size)[0] for size in (before, after)}
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=groups[before]) as ex:
        model = Net(ex)
        reference, optimiser = unsharded(model, groups[before]), adam(model)
        train(rank, model, optimiser, range(2))
        save(tmp_path, model, optimiser)
    with rank.exchange(EXPERTS, HIDDEN, TOPK, group=groups[after]) as ex:
        model = Net(ex, seed=1)
        optimiser = adam(model)
        load(tmp_path, model, optimiser)
        train(rank, model, optimiser, range(2, 4))
    train_reference(rank, reference, adam(reference), range(4))
    assert_same(model, reference, ex)


@on_ranks(4, across=False)
def test_a_distributed_checkpoint_is_whole_without_the_exchanges_group(rank, tmp_path):
    """As with mpi4py, `max_ranks` or a ticket."""
    from torch.distributed import checkpoint

    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        reference = unsharded(model)
        with mock.patch.object(Sharding, "group", None):
            checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
            other = Net(ex, seed=1)
            checkpoint.load(state := other.state_dict(), checkpoint_id=tmp_path)
            other.load_state_dict(torch.load(io.BytesIO(serialised(state)), weights_only=True))
        assert_same(other, reference, ex)
        other = Net(ex, seed=2)
        checkpoint.load(other.state_dict(), checkpoint_id=tmp_path)
        assert_same(other, reference, ex)


@pytest.mark.parametrize("assign", [False, True])
@on_ranks(4, across=False)
def test_a_rank_loads_its_own_file_and_no_other(rank, assign):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        model = Net(ex)
        reference, optimiser = unsharded(model), adam(model)
        train(rank, model, optimiser, range(2))
        files = [None] * rank.size
        with torch.inference_mode():
            mine = serialised([model.state_dict(), optimiser.state_dict()])
        dist.all_gather_object(files, mine)

        model = Net(ex, seed=1)
        weights, state = torch.load(io.BytesIO(files[rank.index ^ 1]), weights_only=True)
        for target, other in [(model, weights), (model, dict(weights)), (adam(model), state)]:
            with pytest.raises(ValueError, match=r"holds the experts in range.*, but this rank has those in"):
                target.load_state_dict(other)

        weights, state = torch.load(io.BytesIO(files[rank.index]), map_location="cpu", weights_only=True)
        model.load_state_dict(weights, assign=assign)
        optimiser = adam(model.to(rank.device))
        optimiser.load_state_dict(state)
        train(rank, model, optimiser, range(2, 4))
    train_reference(rank, reference, adam(reference), range(4))
    assert_same(model, reference, ex)


@on_ranks(4, across=False)
def test_the_state_of_an_unsharded_model_loads(rank):
    with rank.exchange(EXPERTS, HIDDEN, TOPK) as ex:
        reference, model = unsharded(Net(ex)), Net(ex, seed=1)
        plain, optimiser = adam(reference), adam(model)
        train_reference(rank, reference, plain, range(2))
        weights, state = torch.load(io.BytesIO(serialised([reference.state_dict(), plain.state_dict()])))
        model.load_state_dict(weights)
        optimiser.load_state_dict(state)
        train(rank, model, optimiser, [2])
    train_reference(rank, reference, plain, [2])
    assert_same(model, reference, ex)


@on_ranks(4, across=False)
def test_parametrised_experts_are_saved_whole_or_refused(rank, tmp_path):
    from torch.nn.utils import parametrizations, parametrize

    def parametrised(seed):
        model = Net(ex, seed)
        parametrize.register_parametrization(model.layers[0].experts, "down_proj", torch.nn.Tanh())
        parametrizations.weight_norm(model.layers[1].experts, "down_proj")
        return model

    with rank.exchange(8, HIDDEN, TOPK) as ex:
        model, loaded = parametrised(0), parametrised(1)
        optimiser = adam(model)
        train(rank, model, optimiser, [0])
        save(tmp_path, model, optimiser)
        load(tmp_path, loaded, adam(loaded))
        torch.testing.assert_close(list(loaded.parameters()), list(model.parameters()), atol=0, rtol=0)

        with mock.patch.object(torch.__future__, "get_swap_module_params_on_conversion", return_value=True):
            for convert in (model.double, lambda: model.load_state_dict(loaded.state_dict())):
                with pytest.raises(ValueError, match="would drop the hooks"):
                    convert()

        model = Net(ex)
        with pytest.raises(TypeError, match=r"cannot be pickled.*save its state_dict"):
            serialised(model)
        parametrizations.weight_norm(model.layers[0].experts, "down_proj", dim=1)
        with pytest.raises(ValueError, match="WeightNorm that spans experts"):
            train(rank, model, adam(model), [0])
        with pytest.raises(ValueError, match="cannot be saved as one tensor"):
            model.state_dict()


@on_ranks(4, across=False)
def test_shards_say_whose_they_are_after_the_group_is_gone(rank):
    group = pairs()
    with rank.exchange(4, HIDDEN, TOPK, group=group) as ex:
        model = Net(ex)
    dist.barrier()
    dist.destroy_process_group(group)
    files = [None] * rank.size
    dist.all_gather_object(files, serialised(model.state_dict()))
    model.load_state_dict(torch.load(io.BytesIO(files[rank.index])))
    with pytest.raises(ValueError, match="holds the experts in range"):
        model.load_state_dict(torch.load(io.BytesIO(files[rank.index ^ 1])))


@on_ranks(4, across=False)
def test_files_of_format_1_load_whole_and_convert(rank, tmp_path):
    files = [torch.load(FORMAT_1 / f"rank{index}.pt", map_location=rank.device) for index in range(2)]
    mine, group = files[rank.index % 2], pairs()
    with rank.exchange(3, 8, TOPK, group=group) as ex:
        model = ferry_ep.nn.MoE(ex, 4)
        optimiser = torch.optim.AdamW(model.parameters())
        model.load_state_dict(mine["model"])
        optimiser.load_state_dict(mine["optimiser"])
        torch.testing.assert_close(dict(model.named_parameters()), mine["model"], atol=0, rtol=0)
        save(tmp_path, model, optimiser)  # Before any step.

        model(mine["x"]).square().mean().backward()
        ferry_ep.nn.average_gradients(model)
        optimiser.step()
        torch.testing.assert_close(dict(model.named_parameters()), mine["after the next step"])

    with rank.exchange(3, 8, TOPK) as ex:
        model = ferry_ep.nn.MoE(ex, 4)
        optimiser = torch.optim.AdamW(model.parameters())
        with pytest.raises(ValueError, match="has 2 experts, but this rank has"):
            optimiser.load_state_dict(files[0]["optimiser"])
        load(tmp_path, model, optimiser)
        model(mine["x"]).square().mean().backward()
        ferry_ep.nn.average_gradients(model)
        optimiser.step()
    for name, shard in model.experts.named_parameters("experts"):
        whole = torch.cat([file["after the next step"][name] for file in files])
        torch.testing.assert_close(shard.detach(), whole[rank.index : rank.index + 1])
