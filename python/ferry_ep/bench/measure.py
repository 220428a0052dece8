"""One rank's part of the benchmark: each operation is checked, then timed."""

import dataclasses
import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import Dispatched, Exchange, _group
from .baseline import Baseline
from .inputs import make_inputs
from .options import Options
from .verify import Verifier

_OPERATIONS = 7


def _reduce(value: float, operation: Any = dist.ReduceOp.SUM) -> float:
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return float(tensor)


def _row_bytes(*matrices: torch.Tensor) -> int:
    return sum(matrix.shape[1] * matrix.element_size() for matrix in matrices)


class Benchmark:
    def __init__(self, options: Options, device: torch.device, sharing: bool) -> None:
        self._options, self._device, self._sharing = options, device, sharing
        self._rank = dist.get_rank()
        self._inputs = make_inputs(options, self._rank, device)
        self._verifier = Verifier(options, self._rank, device)
        self._baseline = (
            Baseline(options, nccl=device.type == "cuda" and not sharing) if options.baseline else None
        )
        self._results: list[dict[str, Any]] = []

    def _remote_rows(self, homes: Sequence[int]) -> float:
        """For the mean rank, a row per token and each other home that it goes to. `homes` is by rank."""
        ranks = self._inputs.topk_idx // self._options.experts_per_rank
        goes_to = torch.tensor(homes, device=self._device)[ranks].sort(1).values
        distinct = goes_to.diff(dim=1, prepend=goes_to[:, :1] - 1) != 0
        return _reduce(int((distinct & (goes_to != homes[self._rank])).sum())) / self._options.ranks

    def _network(self, exchange: Exchange) -> dict[str, Any] | None:
        if max(exchange.nodes) == 0:
            return None
        native, peers = exchange._calls.native, _group.adapt(None)
        # As much as a timed run sends.
        sent = max(self._results[1]["net_bytes"] * self._options.calls, 1)
        rates = [native.plain_write_rate(peers.rank, peers.size, peers.all_gather, sent) for _ in range(3)]
        rate = _reduce(statistics.median(rates)) / peers.size
        return {"path": native.network(), "plain_gb_per_s": round(rate / 1e9, 3)}

    def run(self) -> dict[str, Any]:
        with self._exchange() as exchange:
            self._dispatch(exchange, "rank", fp8=True)
            for layout in ("rank", "expert"):
                self._combines(exchange, layout, self._dispatch(exchange, layout))
            network = self._network(exchange)
        settings = dataclasses.asdict(self._options)
        del settings["json"]
        on_gpu = self._device.type == "cuda"
        return settings | {
            "hardware": torch.cuda.get_device_name(self._device) if on_gpu else f"{platform.machine()} CPU",
            "ranks_share_a_gpu": self._sharing,
            "num_sms": exchange.num_sms if on_gpu else None,
            "baseline": self._baseline and self._baseline.name,
            "window_bytes": exchange.window_bytes,
            "nodes": max(exchange.nodes) + 1,
            "network": network,
            "operations": self._results,
            "verified": all(result["verified"] for result in self._results),
        }

    def _exchange(self, direct_bytes: int = 0) -> Exchange:
        options = self._options
        shape = (options.experts, options.hidden, options.topk, max(options.tokens, 1))
        return Exchange(
            None,
            *shape,
            self._device,
            num_sms=options.num_sms,
            timeout=options.timeout,
            transport=options.transport,
            ranks_per_node=options.ranks_per_node,
            direct_bytes=direct_bytes,
        )

    def _dispatch(self, exchange: Exchange, layout: str, fp8: bool = False) -> Dispatched:
        inputs, baseline = self._inputs, self._baseline
        x = inputs.fp8() if fp8 else inputs.x
        matrices = [x[0].view(torch.uint8), x[1]] if isinstance(x, tuple) else [x]
        routing = (inputs.topk_idx, inputs.weights)
        got: Dispatched = self._measure(
            f"dispatch {'fp8' if fp8 else 'bf16'} by {layout}",
            exchange,
            lambda: exchange.dispatch(x, *routing, layout=layout),
            self._verifier.dispatch_by_rank if layout == "rank" else self._verifier.dispatch_by_expert,
            lambda got: (len(got.x), _row_bytes(*matrices)),
            (lambda: baseline.dispatch(matrices, *routing, layout == "expert")) if baseline else None,
        )
        return got

    def _combines(self, exchange: Exchange, layout: str, got: Dispatched) -> None:
        inputs, baseline, by_expert = self._inputs, self._baseline, layout == "expert"
        y = self._verifier.run_experts(got)
        weights = got.weights if by_expert else None

        def right(out: torch.Tensor) -> bool:
            return self._verifier.combine(out, inputs, by_expert, exchange.nodes)

        def size(_: torch.Tensor) -> tuple[int, int]:
            return len(y), _row_bytes(y)

        plain = None
        if baseline:
            plan = baseline.dispatch([], inputs.topk_idx, inputs.weights, by_expert)[1]
            plain = lambda: baseline.combine(y, plan)  # noqa: E731
        self._measure(
            f"combine by {layout}",
            exchange,
            lambda: exchange.combine(y, got.route, weights),
            right,
            size,
            plain,
        )
        baseline_us = self._results[-1]["baseline_us"]

        with self._exchange(direct_bytes=y.nbytes) as direct:
            route = direct.dispatch(inputs.x, inputs.topk_idx, layout=layout).route
            placed = direct.empty(y.shape, y.dtype).copy_(y)
            self._measure(
                f"direct combine by {layout}",
                direct,
                lambda: direct.combine(placed, route, weights),
                right,
                size,
                None,
            )
            self._results[-1]["baseline_us"] = baseline_us

    def _measure(
        self,
        name: str,
        exchange: Exchange,
        call: Callable[[], Any],
        right: Callable[[Any], bool],
        size: Callable[[Any], tuple[int, int]],
        plain: Callable[[], object] | None,
    ) -> Any:
        """`size` gives the rows on the experts' side, and their bytes each. Returns the call's result."""
        if self._rank == 0:
            print(f"[{len(self._results) + 1}/{_OPERATIONS}] {name}", file=sys.stderr, flush=True)
        options = self._options
        dist.barrier()
        before = exchange.stats()
        result = call()
        moved = {
            name: _reduce(total - before[name]) / options.ranks for name, total in exchange.stats().items()
        }
        verified = right(result)
        microseconds = self._time(call, options.calls, options.runs)
        # Once more, now that the rings and flags have been used.
        verified &= right(call())
        exchange.synchronize()
        rows, row_bytes = size(result)
        self._results.append(
            {
                "name": name,
                "us": round(microseconds, 1),
                "gb_per_s": round(_reduce(rows) / options.ranks * row_bytes / microseconds / 1e3, 2),
                "link_bytes": round(moved["link_bytes"]),
                "least_link_bytes": round(self._remote_rows(range(options.ranks)) * row_bytes),
                "net_bytes": round(moved["net_bytes_sent"]),
                "least_net_bytes": round(self._remote_rows(exchange.nodes) * row_bytes),
                "net_writes": moved["net_writes"],
                "baseline_us": plain and round(self._time_baseline(plain), 1),
                "verified": _reduce(not verified) == 0,
            }
        )
        return result

    def _time_baseline(self, plain: Callable[[], object]) -> float:
        # Through the host, a call takes about a second.
        slow = self._sharing
        return self._time(
            plain, 1 if slow else self._options.calls, min(self._options.runs, 1 if slow else 5)
        )

    def _time(self, call: Callable[[], object], calls: int, runs: int) -> float:
        """The slowest rank's microseconds per call, as the median of the runs."""
        times = []
        for _ in range(runs):
            dist.barrier()
            call()  # Lines the ranks up.
            times.append(_reduce(self._time_calls(call, calls) / calls, dist.ReduceOp.MAX))
        return statistics.median(times)

    def _time_calls(self, call: Callable[[], object], calls: int) -> float:
        if self._device.type == "cpu":
            began = time.perf_counter()
            for _ in range(calls):
                call()
            return (time.perf_counter() - began) * 1e6
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3
