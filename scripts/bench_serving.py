"""Measures a vLLM engine on Ferry's native back end, and on each of the drop-in's, with ranks on this host.

python scripts/bench_serving.py --model Qwen/Qwen3-30B-A3B-FP8 --data-parallel-size 8 \\
    --kv-cache-memory-bytes 8G

It takes the flags of vLLM's engine, such as --enable-dbo. A back end that refuses them is reported as such.
Fix the size of the KV cache, or vLLM gives it whatever a back end leaves free.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import resource
import socket
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

BACK_ENDS = ("native", "deepep_high_throughput", "deepep_low_latency", "deepep_v2")


class Measured(NamedTuple):
    prefill_seconds: float
    decode_seconds: float
    peak_bytes: int


def seconds_for(llm: LLM, requests: int, prompt_tokens: int, answer_tokens: int) -> float:
    """The second of two runs, with new random prompts."""
    settings = SamplingParams(temperature=0, max_tokens=answer_tokens, ignore_eos=True, detokenize=False)
    for _ in range(2):
        prompts = torch.randint(llm.model_config.get_vocab_size(), (requests, prompt_tokens)).tolist()
        dist.barrier()
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)
    return time.perf_counter() - start


def peak_bytes() -> int:
    """On a GPU, all that is in use on the card. That is the peak, since torch keeps what it has reserved."""
    if not torch.cuda.is_available():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    free, total = torch.cuda.mem_get_info()
    return total - free


def measure(back_end: str, environment: dict[str, str], flags: list[str], options: Any) -> Measured:
    # The plugins load while the engine's flags are set up, so the environment must be complete by then.
    os.environ.pop("FERRY_VLLM", None)
    os.environ.update(environment, **({"FERRY_VLLM": "1"} if back_end == "native" else {}))
    os.environ.setdefault("VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION", "1")
    os.environ.setdefault("EP_DISABLE_GIN", "1")
    flags = [*flags, "--enable-expert-parallel", "--distributed-executor-backend=external_launcher"]
    flags += [] if back_end == "native" else [f"--all2all-backend={back_end}"]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(flags)))
    torch.manual_seed(llm.llm_engine.vllm_config.parallel_config.data_parallel_rank)
    prefill = seconds_for(llm, options.requests, options.prompt_tokens, 1)
    decode = seconds_for(llm, options.requests, 1, options.answer_tokens)
    return Measured(prefill, decode, peak_bytes())


def on_all_ranks(back_end: str, ranks: int, flags: list[str], options: Any) -> Measured:
    """The slowest rank's times, and the largest rank's memory."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
    with concurrent.futures.ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(measure, back_end, shared | place, flags, options) for place in places]
        return Measured(*map(max, zip(*(each.result() for each in running), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data-parallel-size", type=int, required=True, help="the ranks, one for each GPU")
    parser.add_argument("--back-ends", nargs="+", choices=BACK_ENDS, default=BACK_ENDS)
    parser.add_argument("--requests", type=int, default=64, help="on each rank; default: %(default)s")
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="for prefill; default: %(default)s")
    parser.add_argument("--answer-tokens", type=int, default=256, help="for decode; default: %(default)s")
    options, flags = parser.parse_known_args()
    ranks = options.data_parallel_size
    lines = [f"{'Back end':24}{'Prefill, tokens/s':>20}{'Decode, tokens/s':>20}{'MB a rank':>12}"]
    for back_end in options.back_ends:
        try:
            got = on_all_ranks(back_end, ranks, [*flags, f"--data-parallel-size={ranks}"], options)
        except Exception as error:
            lines.append(f"{back_end:24}failed: {' '.join(str(error).split())[:200]}")
            continue
        prefill = ranks * options.requests * options.prompt_tokens / got.prefill_seconds
        decode = ranks * options.requests * options.answer_tokens / got.decode_seconds
        lines.append(f"{back_end:24}{prefill:20,.0f}{decode:20,.0f}{got.peak_bytes / 1e6:12,.0f}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
