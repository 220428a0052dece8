"""Trains a Hugging Face MoE model to count, with its experts sharded and the tokens sent through Ferry.

It saves a checkpoint and exports the model. Run again, on any number of ranks, it resumes.

torchrun --standalone --nproc-per-node=4 examples/finetune.py runs/count --steps 20
torchrun --standalone --nproc-per-node=2 examples/finetune.py runs/count --steps 40
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.distributed.checkpoint import load_optimizer_distributed, save_optimizer_distributed
from transformers.distributed.configuration_utils import DistributedConfig

import ferry_ep.nn
import ferry_ep.transformers  # Registers "ferry".

BATCH, MICRO_BATCHES, LENGTH, NUMBERS = 48, 2, 8, 32
LEARNING_RATE, MAX_NORM = 3e-3, 1.0


def small_model() -> Any:
    """Stands in for a pretrained one."""
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=NUMBERS,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=24,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


def batch(step: int) -> torch.Tensor:
    first = torch.randint(NUMBERS, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (first + torch.arange(LENGTH)) % NUMBERS


def optimiser_for(model: torch.nn.Module) -> torch.optim.Optimizer:
    # The experts are on a mesh of their own, and one kernel of the optimiser takes only one mesh.
    groups: dict[Any, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return torch.optim.AdamW([{"params": group} for group in groups.values()], LEARNING_RATE)


def finetune(source: str, output: Path, steps: int, ep_size: int) -> Iterator[tuple[int, float]]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    done = max((int(mark.parent.name) for mark in output.glob("checkpoints/*/complete")), default=0)
    resumed, saved = output / "checkpoints" / str(done), output / "checkpoints" / str(steps)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        resumed if done else source,
        distributed_config=DistributedConfig(fsdp_size=ranks, ep_size=ep_size, ep_implementation="ferry"),
    )
    optimiser = optimiser_for(model.train())
    if done:
        load_optimizer_distributed(model, optimiser, str(resumed / "optimiser"))

    for step in range(done, steps):
        total = torch.zeros((), device=model.device)
        for ids in batch(step).to(model.device).tensor_split(ranks)[rank].tensor_split(MICRO_BATCHES):
            share = model(ids, labels=ids).loss * len(ids) / BATCH
            (share * ranks).backward()  # FSDP takes the mean over the ranks.
            total += share.detach()
        ferry_ep.nn.clip_grad_norm_(model, MAX_NORM)
        optimiser.step()
        optimiser.zero_grad()
        dist.all_reduce(total)
        yield step, total.item()

    if steps > done:
        model.save_pretrained(saved, distributed_checkpoint=True)
        save_optimizer_distributed(model, optimiser, str(saved / "optimiser"))
        if rank == 0:
            (saved / "complete").touch()
    model.save_pretrained(output / "export")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder for checkpoints and the exported model")
    parser.add_argument("--model", help="a name or a folder; by default a small random model")
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    parser.add_argument("--ep-size", type=int, help="the ranks that divide the experts; by default all")
    options = parser.parse_args()
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if not 2 <= ranks <= BATCH // MICRO_BATCHES:
        parser.error(f"WORLD_SIZE is {ranks}; start 2 to {BATCH // MICRO_BATCHES} ranks with torchrun")

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    source = options.model or str(options.output / "initial")
    if options.model is None and dist.get_rank() == 0:
        small_model().save_pretrained(source)
    dist.barrier()
    for step, loss in finetune(source, options.output, options.steps, options.ep_size or ranks):
        if dist.get_rank() == 0:
            print(f"step {step:3} loss {loss:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
