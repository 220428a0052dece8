"""Tiny Hugging Face models, and their training by `Trainer` and by one process."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
# On three ranks, 4 experts leave one rank without any, and 20 tokens cannot reach all of 47.
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 47, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 7},
}


def build(kind, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"no {' or '.join(missing)}")


def sequences(count, seed=0):
    return torch.randint(50, (count, 6), generator=torch.Generator().manual_seed(seed))


def load(folder, **options):
    import transformers

    transformers.logging.disable_progress_bar()
    options = {"attn_implementation": "eager", "local_files_only": True} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_same_weights(model, plain):
    torch.testing.assert_close(
        model.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3, check_device=False
    )


@contextlib.contextmanager
def as_under_torchrun(rank):
    """transformers and accelerate read the launcher's variables, and take any GPU that they find."""
    values = {"RANK": rank.index, "WORLD_SIZE": rank.size, "LOCAL_WORLD_SIZE": rank.size}
    values |= {"LOCAL_RANK": rank.device.index if rank.on_gpu else rank.index, "OMP_NUM_THREADS": 1}
    values |= {"MASTER_ADDR": "127.0.0.1", "HF_HUB_OFFLINE": 1}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in values.items()}),
        mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device(rank.device.type)),
        # Torch 2.11 gives a mesh NCCL if it sees a GPU and gloo, and NCCL does not take ranks that share one.
        mock.patch.object(dist.device_mesh, "get_backend", return_value="cpu:gloo,cuda:gloo"),
    ):
        yield


def trainer_for(model, folder, steps, **options):
    """Each step takes all 12 sequences, in two micro-batches on three ranks."""
    import transformers

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0.5,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in sequences(12)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer):
    return [
        entry[key] for entry in trainer.state.log_history if "loss" in entry for key in ("loss", "grad_norm")
    ]


def train_alone(model, steps):
    """What `trainer_for` should do, and log."""
    optimiser, log = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0), []
    for _ in range(steps):
        loss = model(sequences(12), labels=sequences(12)).loss
        loss.backward()
        log += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        optimiser.step()
        optimiser.zero_grad()
    return log
