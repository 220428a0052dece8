"""Data parallelism for all but the experts."""

import torch
import torch.distributed as dist

from ._experts import experts_in


@torch.no_grad()
def average_gradients(model: torch.nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Collective: turns the gradients of each rank's loss into those of the mean of the ranks' losses.

    Call it once before each step of the optimiser, with the group of the exchange. A missing gradient counts
    as zeros.
    """
    layers = experts_in(model)
    ranks, expected = dist.get_world_size(group), len(layers[0].exchange.nodes)
    if ranks != expected:
        raise ValueError(f"group has size {ranks}, but the experts are on {expected} ranks; pass their group")
    sharded = {parameter for layer in layers for parameter in layer.parameters()}
    sums = []
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        parameter.grad /= ranks
        # The backward pass has already summed an expert's gradient over the tokens of all ranks.
        if parameter not in sharded:
            sums.append(dist.all_reduce(parameter.grad, group=group, async_op=True))
    for work in sums:
        work.wait()
