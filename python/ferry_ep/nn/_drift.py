"""Notices when the copies of the shared parameters come to differ under `DistributedDataParallel`.

It assumes that equal gradients give equal steps. They do not if a step also depends on the rank's experts.
A comparison waits on the host, so it runs only at the training passes 1, 2, 4, 8 and so on, and later
at a fixed interval.
"""

import functools
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from . import _copies, _groups, _layers
from ._sharding import Sharding

_LONGEST_INTERVAL: Final = 256


@dataclass
class _Watch:
    sharding: Sharding
    across_replicas_only: bool
    """Whether the wrapper's group leaves out the other ranks of the exchange."""
    passes: int = 0
    began_equal: bool = False


def watch(wrapper: DistributedDataParallel, sharding: Sharding, across_replicas_only: bool) -> None:
    vars(wrapper)["_ferry_watch"] = _Watch(sharding, across_replicas_only)


@_disable_dynamo
def _before_forward(wrapper: Any, state: _Watch) -> None:
    # All ranks make the passes that average gradients, except under `join`.
    if not (torch.is_grad_enabled() and wrapper.require_backward_grad_sync) or wrapper._join_config.enable:
        return
    state.passes += 1
    device, group = state.sharding.device, wrapper.process_group
    if state.passes.bit_count() > 1 and state.passes % _LONGEST_INTERVAL:
        return
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    if any(getattr(hook, "__name__", "") == "post_localSGD_hook" for hook, _ in wrapper._comm_hooks):
        return  # It lets the copies differ on purpose.
    experts = _layers.owners(wrapper.module.parameters())
    shared = {
        name: parameter
        for name, parameter in wrapper.module.named_parameters()
        if parameter not in experts and name not in wrapper.parameters_to_ignore
    }
    if not shared:
        return
    if state.across_replicas_only and (peers := state.sharding.group) is not None:
        # Weights that differ from the start may be the parts of a tensor-parallel model.
        if state.passes == 1:
            state.began_equal = _copies.are_equal(list(shared.values()), peers, device)
        elif state.began_equal:
            advice = (
                f"DistributedDataParallel averages only over the ranks {list(_groups.ranks_of(group))}, so "
                "give it a process_group with all the ranks that train the model"
            )
            _copies.compare(shared, peers, device, advice)
    _copies.compare(shared, group, device, _copies.KEEP_EQUAL)


def install() -> None:
    """Not a forward hook, since `replicate` calls this method without calling the wrapper."""
    pre_forward: Any = DistributedDataParallel._pre_forward

    @functools.wraps(pre_forward)
    def checked(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if (state := getattr(self, "_ferry_watch", None)) is not None:
            _before_forward(self, state)
        return pre_forward(self, *args, **kwargs)

    DistributedDataParallel._pre_forward = checked  # type: ignore[method-assign]
