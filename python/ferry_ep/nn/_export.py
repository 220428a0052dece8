"""Makes `save_pretrained` and the checkpoints of `Trainer` and of accelerate hold all the experts.

They write on one rank what that rank's state dict holds, so the experts are gathered there first.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _group
from .._errors import Error
from . import _groups, _layers, _optimisers
from ._sharding import Sharding

Shards = Iterable[tuple[Sharding, torch.Tensor]]


def _shardings(model: torch.nn.Module) -> list[Sharding]:
    return list(dict.fromkeys(layer._sharding for layer in _layers.within(model) if layer._sharding.size > 1))


def _weights(model: torch.nn.Module) -> Shards:
    """A model with adapters saves only what it trains."""
    is_peft = any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)
    adapted = is_peft or getattr(model, "_hf_peft_config_loaded", False)
    saved = (parameter for parameter in model.parameters() if parameter.requires_grad or not adapted)
    return [(layer._sharding, shard) for shard, layer in _layers.owners(saved).items()]


@contextlib.contextmanager
def _replace_shards(model: torch.nn.Module, by_id: dict[int, torch.Tensor]) -> Iterator[None]:
    """Within it, state dicts hold `by_id[id(shard)]` in place of a shard."""
    shardings = _shardings(model)
    for sharding in shardings:
        sharding.gathered = by_id
    try:
        yield
    finally:
        for sharding in shardings:
            sharding.gathered = None


@contextlib.contextmanager
def _gathered(
    model: torch.nn.Module, shards: Shards, writes: bool, purpose: str, plain: bool = False
) -> Iterator[None]:
    """Collective: within it, the state dicts of the ranks that write hold `shards` whole.

    With `plain`, those of the other ranks hold them as plain tensors, which safetensors can inspect.
    """
    shardings = _shardings(model)
    peers = {sharding: _group.adapt(sharding.required_group(purpose)) for sharding in shardings}
    for sharding in shardings:
        if not _groups.timed_barrier(sharding.required_group(purpose), "save", sharding.timeout):
            raise Error(
                f"{purpose} was not called on all ranks within {sharding.timeout:g} s, and wrote nothing; "
                "call it on every rank, since each holds some of the experts"
            )
    writers = {sharding: group.all_gather(writes) for sharding, group in peers.items()}
    wholes: dict[int, torch.Tensor] = {}
    for sharding, shard in shards:
        if plain:
            wholes[id(shard)] = shard.detach()
        for rank, wanted in enumerate(writers.get(sharding, ())):
            if wanted and (whole := sharding.gather(shard, rank)) is not None:
                wholes[id(shard)] = whole
    problem = None
    try:
        with _replace_shards(model, wholes):
            yield
    except Exception as error:
        problem = error
    # No rank goes on before the files are there, or believes that they are when they are not.
    reports = [text for group in peers.values() for text in group.all_gather(problem and repr(problem))]
    if problem is not None:
        raise problem
    if any(reports):
        raise Error(f"{purpose} failed on the rank that writes: {next(filter(None, reports))}")


def is_pretrained_model(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "save_pretrained") and hasattr(type(module), "base_model_prefix")


def save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    def save(state: dict[str, Any] | None) -> None:
        type(model).save_pretrained(model, save_directory, is_main_process, state, *args, **kwargs)

    shardings = _shardings(model)
    must_gather = shardings and shardings[0].gathered is None and _weights(model)
    # There are no shards if the caller has gathered them.
    if not must_gather or not (shards := dict(_named_shards(model, state_dict))):
        return save(state_dict)
    writes = is_main_process and shardings[0].rank == 0
    with _gathered(model, shards.values(), writes, "save_pretrained"):
        state = dict(model.state_dict() if state_dict is None else state_dict)
        for name, value in state.items():
            if name in shards:
                sharding, shard = shards[name]
                state[name] = sharding.for_saving(shard)
            elif isinstance(value, DTensor):  # `fully_shard` has divided it.
                whole = value.full_tensor()
                state[name] = whole.cpu() if writes else None
        if writes:
            save(state)


def _named_shards(
    model: torch.nn.Module, state_dict: dict[str, Any] | None
) -> Iterator[tuple[str, tuple[Sharding, torch.Tensor]]]:
    owners = _layers.owners(model.parameters())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter not in owners or (state_dict is not None and name not in state_dict):
            continue
        sharding, value = owners[parameter]._sharding, parameter if state_dict is None else state_dict[name]
        if type(value) is not torch.Tensor or len(value) != sharding.num_experts:
            yield name, (sharding, sharding.loaded(name, value))


def extend_savers() -> None:
    """Patches accelerate and `Trainer` only if they are imported, since importing them takes seconds."""
    if (accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)) is not None:
        _extend_accelerator(accelerator)
    if (trainer := getattr(sys.modules.get("transformers.trainer"), "Trainer", None)) is not None:
        _extend_trainer(trainer)


def _all_shards(model: torch.nn.Module) -> list[tuple[Sharding, torch.Tensor]]:
    return [(layer._sharding, shard) for layer in _layers.within(model) for shard in layer._shards().values()]


@functools.cache
def _extend_accelerator(accelerator: Any) -> None:
    save_model, save_state = accelerator.save_model, accelerator.save_state
    load_state = accelerator.load_state

    def applies(self: Any, model: torch.nn.Module) -> bool:
        """Not under accelerate's FSDP, which saves DTensors itself, nor within a save that has gathered."""
        shardings = _shardings(model)
        return bool(shardings) and shardings[0].gathered is None and self.distributed_type != "FSDP"

    def writes(self: Any) -> bool:
        on_each_node = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if on_each_node else self.is_main_process)

    @functools.wraps(save_model)
    def save_whole_model(self: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if not applies(self, model):
            save_model(self, model, *args, **kwargs)
            return
        with _gathered(model, _all_shards(model), writes(self), "Accelerator.save_model"):
            if writes(self):  # Any other rank would write an index of the files by the sizes of its shards.
                save_model(self, model, *args, **kwargs)

    @functools.wraps(save_state)
    def save_whole_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        models = torch.nn.ModuleList(self._models)
        if not applies(self, models):
            return save_state(self, *args, **kwargs)
        shards = _all_shards(models)
        shards += [shard for optimiser in self._optimizers for shard in _optimisers.shards_of(optimiser)]
        with _gathered(models, shards, writes(self), "Accelerator.save_state", plain=True):
            return save_state(self, *args, **kwargs)

    @functools.wraps(load_state)
    def load_whole_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Before safetensors loads a model it inspects its state dict, and takes no DTensor there."""
        models = torch.nn.ModuleList(self._models)
        if not applies(self, models):
            return load_state(self, *args, **kwargs)
        plain = {id(shard): shard.detach() for _, shard in _all_shards(models)}
        with _replace_shards(models, plain):
            return load_state(self, *args, **kwargs)

    accelerator.save_model, accelerator.save_state = save_whole_model, save_whole_state
    accelerator.load_state = load_whole_state


@functools.cache
def _extend_trainer(trainer: Any) -> None:
    """All ranks enter these methods of the class, but only one gets as far as the model or the optimiser."""

    def extend(name: str, shards: Callable[[Any], Shards]) -> None:
        method = getattr(trainer, name)

        @functools.wraps(method)
        def save(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not _shardings(self.model) or self.is_fsdp_enabled:
                return method(self, *args, **kwargs)
            with _gathered(self.model, shards(self), self.args.should_save, f"Trainer.{name}"):
                return method(self, *args, **kwargs)

        setattr(trainer, name, save)

    extend("save_model", lambda self: _weights(self.model))
    extend("_save_optimizer_and_scheduler", lambda self: _optimisers.shards_of(self.optimizer))
    save_checkpoint = trainer._save_checkpoint

    @functools.wraps(save_checkpoint)
    def save_under_own_names(self: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer` resumes with `load_state_dict`, which skips experts that were saved one by one, in the
        format that the model was published in.
        """
        save = vars(self.model).get("save_pretrained")
        if save is None or not _shardings(self.model):
            return save_checkpoint(self, *args, **kwargs)
        self.model.save_pretrained = functools.partial(save, save_original_format=False)
        try:
            return save_checkpoint(self, *args, **kwargs)
        finally:
            self.model.save_pretrained = save

    trainer._save_checkpoint = save_under_own_names
