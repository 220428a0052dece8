"""Notices when the copies of the shared parameters come to differ under DDP or `fully_shard`.

Those assume that equal gradients give equal steps. They do not if a step also depends on the rank's experts.
A comparison waits on the host, so it runs only at the training passes 1, 2, 4, 8 and so on, and later
at a fixed interval.
"""

import functools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from . import _copies, _groups, _layers
from ._sharding import Sharding

_MAX_INTERVAL: Final = 256


@dataclass
class DriftCheck:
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
            self.began_equal = _copies.are_equal(list(shared.values()), peers, device)
        elif self.began_equal:
            ranks = list(_groups.ranks_of(group))
            advice = f"{wrapper} averages only over the ranks {ranks}, so give it all that train the model"
            _copies.compare(shared, peers, device, advice)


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
        _copies.compare(shared, wrapper.process_group, state.sharding.device, _copies.KEEP_EQUAL)


def install() -> None:
    """Patches DDP. A forward hook would not do, since `replicate` calls `_pre_forward` directly."""
    pre_forward: Any = DistributedDataParallel._pre_forward

    @functools.wraps(pre_forward)
    def checked(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if (state := getattr(self, "_ferry_drift_check", None)) is not None:
            _before_forward(self, state)
        return pre_forward(self, *args, **kwargs)

    DistributedDataParallel._pre_forward = checked  # type: ignore[method-assign]
