"""Checks that the ranks' copies of the shared parameters are equal."""

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .._errors import Error
from . import _groups, _layers
from ._sharding import Sharding

_MAX_INTERVAL: Final = 256
_FROZEN, _UNUSED, _DENSE, _SPARSE = range(4)
KEEP_EQUAL: Final = (
    "seed or load the model alike on all of them, and give their optimisers the same settings. Nothing in a "
    "step may depend on one rank's experts alone: clip the model's own gradients, and not copies of them, "
    "with ferry_ep.nn.clip_grad_norm_ or torch's, and use no optimiser that spans parameters, such as LBFGS"
)


def checksums(parameters: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Sums of the bits as integers. Unlike sums of floats, they do not depend on the order of addition."""
    sums = []
    for parameter in parameters:
        values = (parameter.to_local() if isinstance(parameter, DTensor) else parameter).detach().flatten()
        word = {1: torch.uint8, 2: torch.int16}.get(values.element_size(), torch.int32)
        # In the words' own type, which wraps around: a wider one would first make a wider copy.
        sums.append(values.view(word).sum(dtype=word).to(device))
    return torch.stack(sums).long()


def _state(parameter: torch.Tensor) -> int:
    if not parameter.requires_grad:
        return _FROZEN
    return _UNUSED if parameter.grad is None else _SPARSE if parameter.grad.is_sparse else _DENSE


def _min_and_max(
    parameters: Sequence[torch.Tensor], group: dist.ProcessGroup, device: torch.device
) -> list[tuple[int, int, bool]]:
    """Collective: for each parameter its lowest and highest state, and whether its copies are equal."""
    states = torch.tensor([_state(parameter) for parameter in parameters], device=device)
    # Frozen weights can be most of the model, and do not drift.
    trained = [parameter if parameter.requires_grad else parameter.new_zeros(1) for parameter in parameters]
    mine = torch.stack([states, checksums(trained, device)])
    extremes = torch.cat([mine, -mine]).T.contiguous()
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return [
        (-minus_lowest, highest, checksum == -minus_checksum)
        for highest, checksum, minus_lowest, minus_checksum in extremes.tolist()
    ]


def compare(
    named: dict[str, torch.Tensor], group: dist.ProcessGroup, device: torch.device, advice: str
) -> list[tuple[torch.Tensor, bool]]:
    """Collective: checks that the ranks' copies agree, and returns those that some rank has a gradient for,
    each with whether that is sparse.
    """
    used = []
    extremes = _min_and_max(list(named.values()), group, device)
    for name, (lowest, highest, equal) in zip(named, extremes, strict=True):
        if lowest == _FROZEN != highest:
            raise Error(f"model.{name} is frozen on some ranks only; freeze the same parameters on all")
        if not equal:
            raise Error(f"model.{name} differs between the ranks {list(_groups.ranks_of(group))}; {advice}")
        if highest > _UNUSED:
            used.append((named[name], highest == _SPARSE))
    return used


@dataclass
class DriftCheck:
    """Notices when the copies come to differ under DDP or `fully_shard`.

    Those assume that equal gradients give equal steps. They do not if a step also depends on the rank's
    experts. A comparison waits on the host, so it runs only at the training passes 1, 2, 4, 8 and so on, and
    later at a fixed interval.
    """

    sharding: Sharding
    across_replicas_only: bool
    """Whether the wrapper's group leaves out the other ranks of the exchange."""
    passes: int = 0
    began_equal: bool = False

    def is_due(self) -> bool:
        """Counts a training pass, and returns whether it should compare the copies."""
        self.passes += 1
        capturing = self.sharding.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return not capturing and (self.passes.bit_count() == 1 or self.passes % _MAX_INTERVAL == 0)

    def check_exchange(self, shared: dict[str, torch.Tensor], wrapper: str, group: dist.ProcessGroup) -> None:
        """Compares the ranks of the exchange, if the wrapper does not average over them."""
        peers, device = self.sharding.group, self.sharding.device
        if not self.across_replicas_only or peers is None:
            return
        # Weights that differ from the start may be the parts of a tensor-parallel model.
        if self.passes == 1:
            self.began_equal = all(equal for *_, equal in _min_and_max(list(shared.values()), peers, device))
        elif self.began_equal:
            ranks = list(_groups.ranks_of(group))
            advice = f"{wrapper} averages only over the ranks {ranks}, so give it all that train the model"
            compare(shared, peers, device, advice)


def _shared(model: torch.nn.Module, ignored: Container[str] = ()) -> dict[str, torch.Tensor]:
    experts = _layers.owners(model.parameters())
    return {
        name: each for name, each in model.named_parameters() if each not in experts and name not in ignored
    }


def check_under_fully_shard(model: torch.nn.Module, sharding: Sharding, group: dist.ProcessGroup) -> None:
    """Called in the first forward pass, if the mesh leaves out the other ranks of the exchange."""
    if "_ferry_drift_check" in vars(model):
        return
    state = vars(model)["_ferry_drift_check"] = DriftCheck(sharding, True)

    @_disable_dynamo
    def check(module: torch.nn.Module, *_: Any) -> None:
        if (torch.is_grad_enabled() or state.passes == 0) and state.is_due() and (shared := _shared(module)):
            state.check_exchange(shared, "fully_shard", group)

    check(model)
    model.register_forward_pre_hook(check)


@_disable_dynamo
def _before_forward(wrapper: Any, state: DriftCheck) -> None:
    # All ranks make the passes that average gradients, except under `join`.
    if not (torch.is_grad_enabled() and wrapper.require_backward_grad_sync) or wrapper._join_config.enable:
        return
    if not state.is_due():
        return
    if any(getattr(hook, "__name__", "") == "post_localSGD_hook" for hook, _ in wrapper._comm_hooks):
        return  # It lets the copies differ on purpose.
    if shared := _shared(wrapper.module, wrapper.parameters_to_ignore):
        state.check_exchange(shared, "DistributedDataParallel", wrapper.process_group)
        compare(shared, wrapper.process_group, state.sharding.device, KEEP_EQUAL)


def patch_ddp() -> None:
    """Patches DDP. A forward hook would not do, since `replicate` calls `_pre_forward` directly."""
    pre_forward: Any = DistributedDataParallel._pre_forward

    @functools.wraps(pre_forward)
    def checked(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if (state := getattr(self, "_ferry_drift_check", None)) is not None:
            _before_forward(self, state)
        return pre_forward(self, *args, **kwargs)

    DistributedDataParallel._pre_forward = checked  # type: ignore[method-assign]
