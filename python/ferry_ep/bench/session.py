"""What the benchmarks share on one rank: making exchanges, timing calls and describing the run."""

import dataclasses
import platform
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.distributed as dist

from .. import Exchange, _group
from .inputs import make_routing
from .options import Options
from .verify import Verifier

_COUNTED: Final = ("link_bytes", "net_bytes_sent", "net_writes", "local_pass_ns")
_COMPILE_SECONDS: Final = 300


def reduce(value: float, operation: Any = dist.ReduceOp.SUM) -> float:
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return float(tensor)


def on_all_ranks(condition: bool) -> bool:
    return reduce(not condition) == 0


@dataclass(frozen=True)
class Session:
    options: Options
    device: torch.device
    rank: int
    ranks_per_gpu: int  # 0 on CPU.

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def sharing(self) -> bool:
        return self.ranks_per_gpu > 1

    def print_progress(self, step: int, steps: int, name: str) -> None:
        if self.rank == 0:
            print(f"[{step}/{steps}] {name}", file=sys.stderr, flush=True)

    def exchange(
        self, num_sms: int | None, direct_bytes: int = 0, group: Any = None, balanced: bool = False
    ) -> Exchange:
        options = self.options
        shape = (options.experts, options.hidden, options.topk, max(options.tokens, 1))
        return Exchange(
            group,
            *shape,
            self.device,
            num_sms=num_sms,
            # Peers wait while a rank compiles.
            timeout=options.timeout + (_COMPILE_SECONDS if options.link_delay else 0),
            transport=options.transport,
            ranks_per_node=options.ranks_per_node,
            direct_bytes=direct_bytes,
            spare_experts=options.spare_experts if balanced else 0,
            expert_bytes=(options.expert_bytes or None) if balanced else None,
        )

    def verifier(self, tokens: int) -> Verifier:
        return Verifier(dataclasses.replace(self.options, tokens=tokens), self.rank, self.device)

    def describe(self, exchange: Exchange) -> dict[str, Any]:
        settings = dataclasses.asdict(self.options)
        del settings["json"], settings["plot"]
        hardware = torch.cuda.get_device_name(self.device) if self.on_gpu else f"{platform.machine()} CPU"
        return settings | {
            "hardware": hardware,
            "ranks_share_a_gpu": self.sharing,
            "num_sms": exchange.num_sms if self.on_gpu else None,
            "window_bytes": exchange.window_bytes,
            "nodes": max(exchange.nodes) + 1,
        }

    def plot_sizes(self) -> list[int]:
        """The batches that `--plot` times: powers of 4, and then `--tokens`."""
        tokens = self.options.tokens
        return [*(4**power for power in range(tokens.bit_length()) if 4**power < tokens), tokens]

    def plot_data(self, exchange: Exchange, times: list[dict[str, Any]]) -> dict[str, Any]:
        """What `--plot` draws. `rows[source][rank]` counts a token once for each rank that takes it."""
        sent = self.options.is_token_in_rank(make_routing(self.options, self.rank)).sum(0).tolist()
        return {"times": times, "rows": _group.adapt(None).all_gather(sent), "nodes": list(exchange.nodes)}

    def count(self, exchange: Exchange, call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
        """The call's result, and what it adds to the mean rank's totals of traffic."""
        dist.barrier()
        before = exchange.stats()
        result = call()
        after = exchange.stats()
        return result, {name: reduce(after[name] - before[name]) / self.options.ranks for name in _COUNTED}

    def time(self, call: Callable[[], object], calls: int, runs: int) -> float:
        """The slowest rank's microseconds per call, as the median of the runs."""
        times = []
        for _ in range(runs):
            dist.barrier()
            call()  # An untimed call, so that the ranks start together.
            times.append(reduce(self.clock(call, calls) / calls, dist.ReduceOp.MAX))
        return statistics.median(times)

    def time_baseline(self, call: Callable[[], object]) -> float:
        # Ranks that share a GPU use gloo, through host memory, where a call takes about a second.
        calls, runs = (1, 1) if self.sharing else (self.options.calls, min(self.options.runs, 5))
        return round(self.time(call, calls, runs), 1)

    def clock(self, call: Callable[[], object], calls: int = 1) -> float:
        """This rank's microseconds for all of the calls."""
        if not self.on_gpu:
            began = time.perf_counter()
            for _ in range(calls):
                call()
            return (time.perf_counter() - began) * 1e6
        start = torch.cuda.Event(enable_timing=True)
        # Spinning until the end would take a core from a proxy, or from a rank that has calls left to queue.
        end = torch.cuda.Event(enable_timing=True, blocking=calls > 1)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3
