"""Decodes with a small, untrained MoE model. On a GPU each step is one replay of a CUDA graph.

torchrun --standalone --nproc-per-node=4 examples/decode.py
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from common import Model, own_part, start

import ferry_ep.nn

PROMPTS = [[0, 1], [2, 3], [4, 5], [6, 7], [7, 0]]


def capture(step: Callable[[], None]) -> Callable[[], None]:
    """Runs `step` once, since torch sets up its kernels on their first use, and then records it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


@torch.no_grad()
def decode(model: Model, prompts: torch.Tensor, steps: int) -> torch.Tensor:
    context, tokens = prompts.clone(), [prompts]

    def step() -> None:
        context.copy_(torch.cat([context[:, 1:], model(context).argmax(1, keepdim=True)], 1))

    # An expert gets at most a row from each sequence, so this capacity drops nothing.
    with ferry_ep.nn.fixed_capacity(model, len(PROMPTS)):
        advance = capture(step) if context.is_cuda else step
        context.copy_(prompts)
        for _ in range(steps):
            advance()
            tokens.append(context[:, -1:].clone())
    return torch.cat(tokens, 1).cpu()


if __name__ == "__main__":
    with start(__doc__) as (device, steps):
        model = Model(device)
        with model.exchange:
            mine = decode(model, own_part(torch.tensor(PROMPTS, device=device)), steps)
            host_waits = model.exchange.stats()["host_waits"]
        parts = [mine] * dist.get_world_size()
        dist.all_gather_object(parts, mine)
        if dist.get_rank() == 0:
            for sequence in torch.cat(parts).tolist():
                print(*sequence)
            print(f"host waits: {host_waits}")
