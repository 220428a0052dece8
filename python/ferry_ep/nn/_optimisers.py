"""Keeps an optimiser's state for the experts sharded in memory, and as DTensors in its state dict.

An optimiser is given only parameters, and may be loaded and saved before its first step, so Ferry cannot
reach it to register hooks. It extends the base class. That changes nothing for an optimiser without experts.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, Final

import torch
from torch._compile import _disable_dynamo
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import _layers
from ._sharding import Sharding

# These treat every parameter as a copy of the other ranks'.
_MIX_RANKS: Final = ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer")
# An optimiser's own parameter groups, while its step runs on those of `_separate_dtensors`.
_ORIGINAL_GROUPS: Final["weakref.WeakKeyDictionary[Optimizer, list[Any]]"] = weakref.WeakKeyDictionary()


def _parameters(groups: list[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def _shardings(optimiser: Optimizer) -> dict[torch.Tensor, Sharding]:
    owners = _layers.owners(_parameters(optimiser.param_groups))
    return {parameter: layer._sharding for parameter, layer in owners.items() if layer._sharding.size > 1}


def _may_be_by_expert(value: Any, parameter: torch.Tensor) -> bool:
    """Factored moments lack one dimension. What lacks more, such as a table of codes, is not by expert."""
    return isinstance(value, torch.Tensor) and value.dim() >= parameter.dim() - 1


def shards_of(optimiser: Optimizer) -> Iterator[tuple[Sharding, torch.Tensor]]:
    for parameter, sharding in _shardings(optimiser).items():
        for value in optimiser.state.get(parameter, {}).values():
            if _may_be_by_expert(value, parameter) and sharding.is_shard(value):
                yield sharding, value


def _converted(optimiser: Optimizer, saved: dict[str, Any], saving: bool) -> dict[str, Any]:
    """A state dict names the parameters by their positions in its groups."""
    shardings = _shardings(optimiser)
    if not shardings:
        return saved
    state = dict(saved["state"])
    # Torch reports it if the groups differ in length.
    for parameter, key in zip(
        _parameters(optimiser.param_groups), _parameters(saved["param_groups"]), strict=False
    ):
        if parameter not in shardings or key not in state:
            continue
        sharding, entry = shardings[parameter], dict(state[key])
        for name, value in entry.items():
            if not _may_be_by_expert(value, parameter):
                continue
            label = f"the optimiser's {name} of parameter {key}"
            shard = sharding.loaded(label, value)
            if shard.shape[1:] == parameter.shape[1:] and not sharding.is_shard(shard):
                raise ValueError(
                    f"{label} has {len(shard)} experts, but this rank has {len(sharding.local)}; load it on "
                    "as many ranks as saved it, and then save it with torch.distributed.checkpoint"
                )
            entry[name] = sharding.for_saving(shard) if saving and sharding.is_shard(shard) else shard
        state[key] = entry
    return {**saved, "state": state}


def _before_step(optimiser: Optimizer, *_: Any) -> None:
    _after_step(optimiser)  # In case the last step raised.
    shardings = _shardings(optimiser)
    if not shardings:
        return
    if any(kind.__name__ in _MIX_RANKS for kind in type(optimiser).__mro__):
        raise ValueError(
            f"the optimiser is a {type(optimiser).__name__}, which would mix different ranks' experts; give "
            "the parameters of the Experts to an ordinary optimiser"
        )
    # State from before `shard_experts` covers all the experts.
    for parameter, sharding in shardings.items():
        entry = optimiser.state.get(parameter, {})
        for name, value in entry.items():
            if _may_be_by_expert(value, parameter) and (shard := sharding.loaded(name, value)) is not value:
                entry[name] = shard.to(parameter.device)
    if any(isinstance(parameter, DTensor) for parameter in _parameters(optimiser.param_groups)):
        _separate_dtensors(optimiser)


def _separate_dtensors(optimiser: Optimizer) -> None:
    """Under `fully_shard` the shared parameters are DTensors, which cannot share a foreach or fused kernel
    with plain ones.
    """
    groups = _ORIGINAL_GROUPS[optimiser] = optimiser.param_groups
    optimiser.param_groups = [
        {**group, "params": [each for each in group["params"] if isinstance(each, DTensor) == distributed]}
        for group in groups
        for distributed in (False, True)
    ]


def _after_step(optimiser: Optimizer, *_: Any) -> None:
    if (groups := _ORIGINAL_GROUPS.pop(optimiser, None)) is not None:
        # Some optimisers keep running values in their groups.
        for group, stepped in zip(groups, optimiser.param_groups[1::2], strict=True):
            group.update(stepped, params=group["params"])
        optimiser.param_groups = groups


def install() -> None:
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        return _converted(self, save(self), saving=True)

    @functools.wraps(load)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        load(self, _converted(self, state_dict, saving=False))

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_disable_dynamo(_before_step))
    register_optimizer_step_post_hook(_disable_dynamo(_after_step))
