"""One rank's part of the benchmark: each operation is checked, then timed."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import Dispatched, Exchange, _group
from . import balance, passes
from .baseline import Baseline
from .inputs import fp8_row_bytes
from .session import Session, on_all_ranks, reduce

_OPERATIONS = 9


class Benchmark:
    def __init__(self, session: Session) -> None:
        self._session, self._options, self._rank = session, session.options, session.rank
        self._verifier = session.verifier(session.options.tokens)
        self._inputs = self._verifier.inputs
        self._baseline = Baseline(session) if session.options.baseline else None
        self._results: list[dict[str, Any]] = []

    def _remote_rows(self, destination_of: Sequence[int]) -> float:
        """Counts a row for each token and remote rank or node that takes it, as a mean over the ranks.

        `destination_of` maps each rank to itself, or to its node.
        """
        ranks = self._inputs.topk_idx // self._options.experts_per_rank
        goes_to = torch.tensor(destination_of, device=ranks.device)[ranks].sort(1).values
        distinct = goes_to.diff(dim=1, prepend=goes_to[:, :1] - 1) != 0
        return reduce(int((distinct & (goes_to != destination_of[self._rank])).sum())) / self._options.ranks

    def _network(self, exchange: Exchange) -> dict[str, Any] | None:
        if max(exchange.nodes) == 0:
            return None
        native, peers = exchange.backend.native, _group.adapt(None)
        # The plain writes send as many bytes as a timed run.
        reference = next(result for result in self._results if result["name"] == "dispatch bf16 by rank")
        sent = max(reference["net_bytes"] * self._options.calls, 1)
        rates = [native.plain_write_rate(peers.rank, peers.size, peers.all_gather, sent) for _ in range(3)]
        rate = reduce(statistics.median(rates)) / peers.size
        # A transport that posts from kernels has no plain writes, and gives 0.
        return {
            "path": exchange.backend.info.network,
            "plain_gb_per_s": round(rate / 1e9, 3) if rate else None,
        }

    def run(self) -> dict[str, Any]:
        with self._session.exchange(self._options.num_sms) as exchange:
            for row_format in ("fp8", "bf16 to fp8"):
                self._dispatch(exchange, "rank", row_format)
            for layout in ("rank", "expert"):
                self._combines(exchange, layout, self._dispatch(exchange, layout, "bf16"))
            network = self._network(exchange)
            times = self._sweep(exchange) if self._options.plot else []
            balanced = [balance.measure(self._session, exchange)] if self._options.spare_experts else []
        return self._session.describe(exchange) | {
            "baseline": self._baseline and self._baseline.name,
            "network": network,
            "operations": self._results,
            "balance": balanced[0] if balanced else None,
            "plot": self._session.plot_data(exchange, times) if times else None,
            "verified": all(point["verified"] for point in self._results + times + balanced),
        }

    def _sweep(self, exchange: Exchange) -> list[dict[str, Any]]:
        sizes, times = self._session.plot_sizes(), []
        for step, tokens in enumerate(sizes, 1):
            self._session.print_progress(step, len(sizes), f"for the plot: {tokens} tokens")
            times += self._points(exchange, tokens)
        return times

    def _points(self, exchange: Exchange, tokens: int) -> list[dict[str, Any]]:
        """A BF16 dispatch and a weighted combine by expert, each checked and timed."""
        session, options, verifier = self._session, self._options, self._session.verifier(tokens)
        inputs, (got, y, correct) = verifier.inputs, verifier.round_trip(exchange)

        def point(name: str, call: Callable[[], object]) -> dict[str, Any]:
            us = round(session.time(call, options.calls, options.runs), 1)
            verified = on_all_ranks(correct[name])
            return {"name": name, "tokens": tokens, "us": us, "baseline_us": None, "verified": verified}

        there = point("dispatch", lambda: exchange.dispatch(inputs.x, inputs.topk_idx, inputs.weights))
        back = point("combine", lambda: exchange.combine(y, got.route, got.weights))
        if baseline := self._baseline:
            plan = baseline.dispatch([], inputs, True)[1]
            there["baseline_us"] = session.time_baseline(lambda: baseline.dispatch([inputs.x], inputs, True))
            back["baseline_us"] = session.time_baseline(lambda: baseline.combine(y, plan))
        return [there, back]

    def _dispatch(self, exchange: Exchange, layout: str, row_format: str) -> Dispatched:
        inputs, baseline = self._inputs, self._baseline
        quantize = "fp8" if row_format == "bf16 to fp8" else None
        matrices = inputs.matrices(row_format)
        x = (matrices[0].view(torch.float8_e4m3fn), matrices[1]) if row_format == "fp8" else inputs.x
        correct = self._verifier.dispatch_by_rank if layout == "rank" else self._verifier.dispatch_by_expert
        got: Dispatched = self._measure(
            f"dispatch {row_format} by {layout}",
            exchange,
            lambda: exchange.dispatch(x, inputs.topk_idx, inputs.weights, layout=layout, quantize=quantize),
            lambda got: correct(got, row_format),
        )
        own = slice(None if self._rank == 0 else 0)
        rows = (x[0][own], x[1][own]) if isinstance(x, tuple) else x[own]
        passes.add_time_alone(
            self._session,
            self._results[-1],
            exchange,
            lambda: exchange.dispatch(rows, inputs.topk_idx[own], layout=layout, quantize=quantize),
        )
        if baseline:
            self._results[-1]["baseline_us"] = self._session.time_baseline(
                lambda: baseline.dispatch(
                    inputs.matrices(row_format) if quantize else matrices, inputs, layout == "expert"
                )
            )
        return got

    def _combines(self, exchange: Exchange, layout: str, got: Dispatched) -> None:
        inputs, baseline, by_expert = self._inputs, self._baseline, layout == "expert"
        y, name = self._verifier.run_experts(got), f"combine by {layout}"
        weights = got.weights if by_expert else None

        def correct(out: torch.Tensor) -> bool:
            return self._verifier.combine(out, by_expert, exchange.nodes)

        self._measure(name, exchange, lambda: exchange.combine(y, got.route, weights), correct, y)
        if baseline:
            plan = baseline.dispatch([], inputs, by_expert)[1]
            self._results[-1]["baseline_us"] = self._session.time_baseline(lambda: baseline.combine(y, plan))

        with self._session.exchange(self._options.num_sms, direct_bytes=y.nbytes) as direct:
            route = direct.dispatch(inputs.x, inputs.topk_idx, layout=layout).route
            placed = direct.empty(y.shape, y.dtype).copy_(y)
            self._measure(
                f"direct {name}", direct, lambda: direct.combine(placed, route, weights), correct, y
            )
            rows = y if self._rank == 0 else placed
            passes.add_time_alone(
                self._session, self._results[-2], direct, lambda: direct.combine(rows, route, weights)
            )
        self._results[-1]["baseline_us"] = self._results[-2]["baseline_us"]
        if not by_expert:
            self._quantized_combine(exchange, got, y)

    def _quantized_combine(self, exchange: Exchange, got: Dispatched, y: torch.Tensor) -> None:
        """Follows the combines by rank, and has their baseline, which sends BF16."""

        def call() -> torch.Tensor:
            return exchange.combine(y, got.route, quantize="fp8")

        def correct(out: torch.Tensor) -> bool:
            return self._verifier.combine(out, False, exchange.nodes, fp8=True)

        try:
            call()
        except ValueError:  # On all ranks, if the transport brings its own kernels.
            return
        self._measure("combine fp8 by rank", exchange, call, correct, y, fp8_row_bytes(y.shape[1]))
        self._results[-1]["baseline_us"] = self._results[-2]["baseline_us"]

    def _measure(
        self,
        name: str,
        exchange: Exchange,
        call: Callable[[], Any],
        correct: Callable[[Any], bool],
        y: torch.Tensor | None = None,
        row_bytes: int = 0,
    ) -> Any:
        """Verifies and times `call`, and returns its result. It is a combine of `y`, or else a dispatch.

        `row_bytes` is the size of a row on the link, if the matrices do not show it.
        """
        session, options = self._session, self._options
        session.print_progress(len(self._results) + 1, _OPERATIONS, name)
        result, moved = session.count(exchange, call)
        verified = correct(result)
        microseconds = session.time(call, options.calls, options.runs)
        pass_us = passes.microseconds(session, exchange, call) if moved["local_pass_ns"] else 0
        # Verified again, now that the rings and flags have been reused.
        verified &= correct(call())
        exchange.synchronize()
        matrices = [result.x, result.scales] if y is None else [y]
        row_bytes = row_bytes or sum(
            each.shape[1] * each.element_size() for each in matrices if each is not None
        )
        rate = reduce(len(matrices[0])) / options.ranks * row_bytes / microseconds / 1e3
        self._results.append(
            {
                "name": name,
                "us": round(microseconds, 1),
                "pass_us": round(pass_us, 1),
                "pass_alone_us": None,
                "own_gpu_us": None if pass_us else round(microseconds, 1),
                "gb_per_s": round(rate, 2),
                "gb_per_s_per_sm": round(rate / exchange.num_sms, 3) if session.on_gpu else None,
                "link_bytes": round(moved["link_bytes"]),
                "least_link_bytes": round(self._remote_rows(range(options.ranks)) * row_bytes),
                "net_bytes": round(moved["net_bytes_sent"]),
                "least_net_bytes": round(self._remote_rows(exchange.nodes) * row_bytes),
                "net_writes": moved["net_writes"],
                "baseline_us": None,
                "verified": on_all_ranks(verified),
            }
        )
        return result
