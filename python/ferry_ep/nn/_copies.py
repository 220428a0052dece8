"""Checks that the ranks' copies of the shared parameters are equal."""

from collections.abc import Sequence
from typing import Final

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .._errors import Error
from . import _groups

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


def are_equal(parameters: Sequence[torch.Tensor], group: dist.ProcessGroup, device: torch.device) -> bool:
    """Collective."""
    return all(equal for _, _, equal in _min_and_max(parameters, group, device))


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
