"""Compares each MoE architecture of the installed transformers, sharded by Ferry, with the unsharded model.

torchrun --standalone --nproc-per-node=2 scripts/sweep_architectures.py [MODEL_TYPE ...]

It builds each small on CPU, and compares the outputs and all gradients, once after `shard_experts` and once
with `ep_implementation="ferry"`. It fails if a result differs, or if Ferry fails where transformers does not.
"""

import argparse
import collections
import contextlib
import copy
import datetime
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig
from transformers.models.auto import configuration_auto, modeling_auto

import ferry_ep.nn
import ferry_ep.transformers
from ferry_ep.nn._linear import is_stacked

# Each value replaces those of its names that a config has.
SMALL = {
    64: "hidden_size d_model embed_dim out_hidden_size moe_hidden_size",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size ffn_hidden_size dense_intermediate_size "
    "intermediate_size_mlp shared_experts_intermediate_size share_expert_dim mlp_dim encoder_ffn_dim "
    "projection_intermediate_size projector_hidden_size output_dim downsample_hidden_size q_lora_rank "
    "kv_lora_rank o_lora_rank",
    16: "head_dim global_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim index_head_dim "
    "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size "
    "mamba_chunk_size chunk_size",
    12: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads num_key_value_heads num_heads index_n_heads linear_num_key_heads "
    "linear_num_heads index_num_heads encoder_attention_heads linear_num_value_heads mamba_n_heads "
    "mamba_num_heads",
    2: "num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k depth",
    1: "n_group num_expert_group n_shared_experts topk_group n_groups first_k_dense_replace num_dense_layers",
}
# What some architectures need besides, for their text model.
SPECIAL: dict[str, dict[str, Any]] = {
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "dots3_note": {"per_layer_config": {}},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 32], "rope_parameters": {"mrope_section": [3, 3, 2]}},
    "glm4v_moe": {"rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "glm5_next": {"qk_rope_head_dim": 0},
    "hy_v4_vl": {"rope_parameters": {"mrope_section": [4, 2, 2]}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "qwen4_exp": {"layer_types": ["linear_attention"] * 4},
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}
VOCABULARY, MAX_PARAMETERS = 128, 30_000_000
MATCHES, WRONG = "matches", "WRONG"


def model_types() -> list[str]:
    """For each folder of transformers with such experts, its first type that has a model."""
    root = Path(transformers.__file__).parent / "models"
    folders = {
        file.parent.name for file in root.glob("*/modeling_*.py") if "@use_experts_impl" in file.read_text()
    }
    found: dict[str, str] = {}
    for mapping in mappings():
        for kind in mapping:
            folder = configuration_auto.model_type_to_module_name(kind)
            if folder in folders:
                found.setdefault(folder, kind)
    return sorted(found.values())


def mappings() -> list[Any]:
    return [
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    ]


def small_arguments(config: Any, layers: int | None, keep: str) -> dict[str, Any]:
    present = config.to_dict()
    sizes = {
        name: size for size, names in SMALL.items() for name in names.split() if name not in keep.split()
    }
    sizes |= {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY, "enable_moe_block": True}
    sizes |= {} if layers is None else {"num_hidden_layers": layers, "num_layers": layers}
    arguments: dict[str, Any] = {name: size for name, size in sizes.items() if name in present}
    for name, value in present.items():
        if name.endswith("_token_id") and name[:3] in ("pad", "bos", "eos"):
            arguments[name] = 0
        elif name in config.sub_configs and value is not None:
            part = getattr(config, name)
            arguments[name] = {"model_type": part.model_type, **small_arguments(part, layers, keep)}
    return arguments


def tokens(rank: int) -> torch.Tensor:
    return torch.randint(1, VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(rank))


def output_of(model: Any, rank: int) -> torch.Tensor:
    torch.manual_seed(rank)
    output: torch.Tensor = model(input_ids=tokens(rank), use_cache=False)[0]
    return output


def loss_of(output: torch.Tensor) -> torch.Tensor:
    return output.float().sin().sum()


def build(kind: str) -> Any:
    """Tries fewer changes to the default config in turn, and raises what the first attempt raised."""
    model_class = getattr(transformers, next(mapping[kind] for mapping in mappings() if kind in mapping))
    problems = []
    for layers, keep in [(4, ""), (4, "head_dim"), (None, ""), (None, "head_dim")]:
        try:
            arguments = small_arguments(model_class.config_class(), layers, keep)
            arguments.get("text_config", arguments).update(copy.deepcopy(SPECIAL.get(kind, {})))
            config = model_class.config_class(**arguments)
            with torch.device("meta"):
                meta_model = model_class(copy.deepcopy(config))
            if meta_model.num_parameters() > MAX_PARAMETERS or not any(map(is_stacked, meta_model.modules())):
                raise ValueError("it stays large, or has no experts")
            torch.manual_seed(0)
            model = model_class._from_config(config, attn_implementation="eager").eval()
            for name, parameter in model.named_parameters():
                if "expert" in name or not parameter.any():  # So that the experts matter, and no logits tie.
                    torch.nn.init.normal_(parameter, std=0.1)
            if not output_of(model, 0).isfinite().all():
                raise ValueError("its output is not finite")
            return model
        except Exception as problem:
            problems.append(problem)
    raise problems[0]


def compare(
    model: Any, plain: Any, finish: Callable[[], None], whole: Callable[[str, Any], torch.Tensor]
) -> None:
    rank = dist.get_rank()
    got = output_of(model, rank)
    loss_of(got).backward()
    finish()
    pairs = {"the output": (got.detach(), output_of(plain, rank).detach())}
    wanted = {name: parameter.grad for name, parameter in plain.named_parameters()}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None or wanted[name] is not None:
            gradient = whole(name, torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            pairs[name] = gradient, torch.zeros_like(gradient) if wanted[name] is None else wanted[name]
    for name, (mine, theirs) in pairs.items():
        if not (mine - theirs).norm() <= 2e-3 * theirs.norm() + 1e-4:
            raise AssertionError(f"{name} is off by {(mine - theirs).norm():.2g} in {theirs.norm():.2g}")


def on_any_rank(run: Callable[[], None]) -> str | None:
    """What `run` raised on the first rank where it did."""
    problem = None
    try:
        run()
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:150]}"
    problems: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(problems, problem)
    return next(filter(None, problems), None)


def check_shard_experts(plain: Any) -> str:
    def whole(name: str, gradient: torch.Tensor) -> torch.Tensor:
        if gradient.shape == plain.get_parameter(name).shape:
            return gradient
        parts = [gradient] * dist.get_world_size()
        dist.all_gather_object(parts, gradient)
        return torch.cat(parts)

    model = copy.deepcopy(plain)
    try:
        exchange = ferry_ep.nn.shard_experts(model, max_tokens=16, timeout=60)
    except ValueError as error:
        return f"refused ({error})"
    with exchange:
        problem = on_any_rank(
            lambda: compare(model, plain, lambda: ferry_ep.nn.average_gradients(model), whole)
        )
    return MATCHES if problem is None else f"{WRONG} ({problem})"


def check_back_end(plain: Any, folder: str) -> str:
    def run(name: str) -> None:
        ranks = dist.get_world_size()
        config = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation=name)
        model = type(plain).from_pretrained(folder, distributed_config=config, attn_implementation="eager")
        compare(model, plain, lambda: None, lambda _, gradient: gradient.full_tensor())
        if name == "ferry" and not ferry_ep.transformers.exchanges(model):
            raise AssertionError("no token went through Ferry")

    if problem := on_any_rank(lambda: plain.save_pretrained(folder, save_original_format=False)):
        return f"fails without Ferry too ({problem})"
    if (problem := on_any_rank(lambda: run("ferry"))) is None:
        return MATCHES
    theirs = on_any_rank(lambda: run("auto"))
    return f"{WRONG} ({problem})" if theirs is None else f"fails without Ferry too ({theirs})"


def check(kind: str, folder: str) -> tuple[str, str]:
    """Collective: the outcomes for `shard_experts`, and for the back end. All ranks name the same folder."""
    ranks = dist.get_world_size()
    try:
        plain = build(kind)
        (sum(loss_of(output_of(plain, rank)) for rank in range(ranks)) / ranks).backward()
    except Exception as error:
        outcome = f"not built small ({type(error).__name__}: {' '.join(str(error).split())[:100]})"
        return outcome, outcome
    return check_shard_experts(plain), check_back_end(plain, folder)


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as mine:
        names = [mine]
        dist.broadcast_object_list(names)
        yield names[0]
        dist.barrier()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="by default all")
    kinds = parser.parse_args().kinds or model_types()
    if unknown := [kind for kind in kinds if not any(kind in mapping for mapping in mappings())]:
        parser.error(f"MODEL_TYPE is {unknown[0]}; use some of {', '.join(model_types())}")
    if os.environ.get("WORLD_SIZE") not in ("2", "3", "4"):
        parser.error(f"WORLD_SIZE is {os.environ.get('WORLD_SIZE')}; start 2 to 4 ranks with torchrun")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or transformers would load onto a GPU.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ferry_ep.transformers.register(max_tokens=16, timeout=60)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    prints, totals = dist.get_rank() == 0, collections.Counter[tuple[str, str]]()
    for kind in kinds:
        with shared_folder() as folder:
            outcomes = dict(zip(("shard_experts", "back end"), check(kind, folder), strict=True))
        totals.update((way, outcome.partition(" (")[0]) for way, outcome in outcomes.items())
        if prints:
            print(f"{kind:28}", *(f"{way}: {outcome}." for way, outcome in outcomes.items()), flush=True)
    if prints:
        print(*(f"{way}, {outcome}: {count}" for (way, outcome), count in sorted(totals.items())), sep="\n")
    dist.destroy_process_group()
    return int(any(outcome == WRONG for _, outcome in totals))


if __name__ == "__main__":
    sys.exit(main())
