"""Measures a vLLM engine on Ferry's native back end, and on each of the drop-in's, with ranks on this host.

python scripts/bench_serving.py --model Qwen/Qwen3-30B-A3B-FP8 --data-parallel-size 8 \\
    --kv-cache-memory-bytes 8G

It takes the flags of vLLM's engine, such as --enable-dbo. A back end that refuses them is reported as such.
Fix the size of the KV cache, or vLLM gives it whatever a back end leaves free. With --load-format dummy, an
unquantised model needs only its config.json. Ranks that outnumber the GPUs share them, under MPS.

The answers of each back end are compared with those of the first. The back end `control` is one engine
without expert parallelism, for a model that fits one GPU.
"""

import argparse
import contextlib
import dataclasses
import math
import multiprocessing
import os
import resource
import signal
import socket
import statistics
import sys
import time
import traceback
import zlib
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import CUDAGraphMode
from vllm.distributed import get_ep_group, get_world_group
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ferry_ep.bench import mps

BACK_ENDS = ("native", "deepep_high_throughput", "deepep_low_latency", "deepep_v2")
CHECKED_TOKENS = 4
HEADING = (
    f"{'Back end':24}{'Prefill, tokens/s':>19}{'Decode, tokens/s':>18}{'MB a rank':>11}{'Of it torch':>13}"
    f"{'Same tokens':>13}{'Log p differs':>15}"
)

Answer = list[tuple[int, float]]  # Each token, with its log probability.


@dataclasses.dataclass
class Measured:
    prefill_rate: float
    decode_rate: float
    used_bytes: int
    torch_bytes: int
    answers: list[Answer]


def randomize(model: torch.nn.Module) -> None:
    """vLLM's dummy weights depend on the sharding, and are too small for the experts to affect an answer."""
    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device)
        if weight.dim() == 1:
            weight.data.fill_("bias" not in name)
            continue
        deviation = 1 if "embed" in name else weight.shape[-1] ** -0.5
        matrices = weight.data if weight.dim() == 3 else weight.data[None]
        first = get_ep_group().rank_in_group * len(weight) if weight.dim() == 3 else 0
        for expert, matrix in enumerate(matrices, first):
            matrix.normal_(0, deviation, generator=generator.manual_seed(zlib.crc32(name.encode(), expert)))


def generate(llm: LLM, prompts: list[list[int]], tokens: int, **settings: Any) -> Any:
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **settings)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)


def answers_for(llm: LLM, rank: int, requests: int) -> list[Answer]:
    """The prompts depend only on the rank. Each has a few tokens more than those of the rank before."""
    generator = torch.Generator().manual_seed(rank)
    prompts = torch.randint(llm.model_config.get_vocab_size(), (requests, 8 + 3 * rank), generator=generator)
    outputs = [each.outputs[0] for each in generate(llm, prompts.tolist(), CHECKED_TOKENS, logprobs=0)]
    return [
        [(token, step[token].logprob) for token, step in zip(each.token_ids, each.logprobs, strict=True)]
        for each in outputs
    ]


def seconds_for(llm: LLM, options: argparse.Namespace, prompt_tokens: int, answer_tokens: int) -> float:
    """The fastest of some runs, with new random prompts."""
    seconds = []
    for _ in range(options.runs):
        prompts = torch.randint(llm.model_config.get_vocab_size(), (options.requests, prompt_tokens)).tolist()
        dist.barrier(get_world_group().cpu_group)
        start = time.perf_counter()
        generate(llm, prompts, answer_tokens)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def memory(ranks: int) -> tuple[int, int]:
    """This rank's share of all that is in use on its GPU, and what torch holds of that, which is its peak."""
    if not torch.cuda.is_available():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, 0
    torch.cuda.synchronize()
    dist.barrier(get_world_group().cpu_group)
    free, total = torch.cuda.mem_get_info()
    dist.barrier(get_world_group().cpu_group)  # Until here no rank frees its memory.
    sharing = len(range(torch.cuda.current_device(), ranks, torch.cuda.device_count()))
    return (total - free) // sharing, torch.cuda.memory_reserved()


def engine_arguments(back_end: str, rank: int, ranks: int, flags: list[str]) -> EngineArgs:
    # The plugins load while the engine's flags are set up, so the environment must be complete by then.
    gpus = torch.cuda.device_count() or ranks
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % gpus), WORLD_SIZE=str(ranks))
    os.environ["FERRY_VLLM"] = str(int(back_end == "native"))
    os.environ.setdefault("VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION", "1")
    os.environ.setdefault("EP_DISABLE_GIN", "1")
    if ranks > gpus:  # NCCL refuses ranks that share a GPU.
        os.environ["VLLM_DISABLE_PYNCCL"] = "1"
        type(current_platform).dist_backend = "gloo"
        flags = [f"--gpu-memory-utilization={0.8 / math.ceil(ranks / gpus)}", *flags]
    flags = [*flags, f"--data-parallel-size={ranks}", "--distributed-executor-backend=external_launcher"]
    flags += ["--no-enable-dbo" if back_end == "control" else "--enable-expert-parallel"]
    flags += [f"--all2all-backend={back_end}"] if back_end.startswith("deepep") else []
    arguments = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags))
    # This one waits on the host. vLLM turns its graphs off only if it compiles the model.
    if back_end == "deepep_high_throughput":
        arguments.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    return arguments


def start_engine(back_end: str, rank: int, ranks: int, flags: list[str]) -> LLM:
    arguments = engine_arguments(back_end, rank, ranks, flags)
    llm = LLM.from_engine_args(arguments)
    if arguments.load_format == "dummy" and llm.model_config.quantization is None:
        llm.apply_model(randomize)
    return llm


def measure(back_end: str, rank: int, ranks: int, flags: list[str], options: argparse.Namespace) -> Measured:
    llm = start_engine(back_end, rank, ranks, flags)
    asking = range(options.data_parallel_size) if back_end == "control" else [rank]
    answers = [answer for each in asking for answer in answers_for(llm, each, options.requests)]
    torch.manual_seed(rank)
    requests = ranks * options.requests
    prefill = requests * options.prompt_tokens / seconds_for(llm, options, options.prompt_tokens, 1)
    decode = requests * options.answer_tokens / seconds_for(llm, options, 1, options.answer_tokens)
    return Measured(prefill, decode, *memory(ranks), answers)


def run_rank(pipe: Connection, environment: dict[str, str], patience: int, *arguments: Any) -> NoReturn:
    """A rank ends itself. To kill one whose kernel is running would fail all clients of its MPS server."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError(f"no result in {patience} s")

    os.environ.update(environment)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(patience)
    try:
        pipe.send(measure(*arguments))
    except BaseException as error:
        traceback.print_exc()
        pipe.send((time.monotonic(), f"{type(error).__name__}: {error}"))
    finally:
        signal.alarm(0)
        with contextlib.suppress(RuntimeError):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        sys.stdout.flush()
        os._exit(0)  # vLLM's own shutdown would wait for a rank that has failed.


def on_all_ranks(back_end: str, flags: list[str], options: argparse.Namespace) -> Measured | str:
    """The slowest rank's rates and the largest rank's memory, or else the first error."""
    ranks = 1 if back_end == "control" else options.data_parallel_size
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    # A fork saves each rank the import of vLLM.
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_initialized() else "fork")
    running, results = [], []
    for rank in range(ranks):
        ours, theirs = context.Pipe()
        arguments = (theirs, environment, options.patience, back_end, rank, ranks, flags, options)
        running.append((ours, context.Process(target=run_rank, args=arguments)))
        running[-1][1].start()
        theirs.close()
    for ours, process in running:
        try:
            results.append(ours.recv())
        except EOFError:
            process.join()
            results.append((0, f"a rank ended with status {process.exitcode}"))
    for _, process in running:
        process.join()
    if errors := [each for each in results if not isinstance(each, Measured)]:
        return str(min(errors)[1])
    return Measured(
        min(each.prefill_rate for each in results),
        min(each.decode_rate for each in results),
        max(each.used_bytes for each in results),
        max(each.torch_bytes for each in results),
        [answer for each in results for answer in each.answers],
    )


def agreement(answers: list[Answer], expected: list[Answer]) -> tuple[float, float]:
    """The share of equal tokens, and the mean difference of their log probabilities.

    Rounding flips a few tokens, so an answer counts only up to its first other one.
    """
    differences, flips = [], 0
    for answer, other in zip(answers, expected, strict=True):
        for (token, log_p), (other_token, other_log_p) in zip(answer, other, strict=True):
            if token != other_token:
                flips += 1
                break
            differences.append(abs(log_p - other_log_p))
    return len(differences) / (len(differences) + flips), statistics.fmean(differences or [math.nan])


def table(results: dict[str, Measured | str]) -> str:
    lines, first = [HEADING], None
    for name, got in results.items():
        if isinstance(got, str):
            lines.append(f"{name:24}failed: {' '.join(got.split())[:200]}")
            continue
        line = f"{name:24}{got.prefill_rate:19,.0f}{got.decode_rate:18,.0f}"
        line += f"{got.used_bytes / 1e6:11,.0f}{got.torch_bytes / 1e6:13,.0f}"
        if first is not None:
            line += "{:13.1%}{:15.4f}".format(*agreement(got.answers, first.answers))
        lines.append(line)
        first = first or got
    return "\n".join(lines)


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The script's own options, and the engine's flags."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data-parallel-size", type=int, required=True, help="the ranks")
    parser.add_argument("--back-ends", nargs="+", choices=("control", *BACK_ENDS), default=BACK_ENDS)
    parser.add_argument("--requests", type=int, default=64, help="on each rank; default: %(default)s")
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="for prefill; default: %(default)s")
    parser.add_argument("--answer-tokens", type=int, default=256, help="for decode; default: %(default)s")
    parser.add_argument("--runs", type=int, default=3, help="the fastest counts; default: %(default)s")
    parser.add_argument("--patience", type=int, default=0, help="the most seconds for a back end")
    return parser.parse_known_args(words)


def main() -> None:
    options, flags = parse(sys.argv[1:])
    with mps.private_daemon(0 < torch.cuda.device_count() < options.data_parallel_size) as settings:
        os.environ.update(settings)
        print(table({back_end: on_all_ranks(back_end, flags, options) for back_end in options.back_ends}))


if __name__ == "__main__":
    main()
