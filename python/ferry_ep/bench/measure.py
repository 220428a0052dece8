"""One rank's part of the benchmark: each operation is checked, then timed."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import Dispatched, Exchange, _group
from . import sweep
from .baseline import Baseline
from .inputs import make_inputs
from .session import Session, on_all_ranks, reduce
from .verify import Verifier

_OPERATIONS = 8


def _row_bytes(*matrices: torch.Tensor) -> int:
    return sum(matrix.shape[1] * matrix.element_size() for matrix in matrices)


class Benchmark:
    def __init__(self, session: Session) -> None:
        options, rank, device = session.options, session.rank, session.device
        self._session, self._options, self._rank = session, options, rank
        self._inputs = make_inputs(options, rank, device)
        self._verifier = Verifier(options, rank, device)
        self._baseline = Baseline(session) if options.baseline else None
        self._results: list[dict[str, Any]] = []

    def _remote_rows(self, homes: Sequence[int]) -> float:
        """For the mean rank, a row per token and each other home that it goes to. `homes` is by rank."""
        ranks = self._inputs.topk_idx // self._options.experts_per_rank
        goes_to = torch.tensor(homes, device=ranks.device)[ranks].sort(1).values
        distinct = goes_to.diff(dim=1, prepend=goes_to[:, :1] - 1) != 0
        return reduce(int((distinct & (goes_to != homes[self._rank])).sum())) / self._options.ranks

    def _network(self, exchange: Exchange) -> dict[str, Any] | None:
        if max(exchange.nodes) == 0:
            return None
        native, peers = exchange._calls.native, _group.adapt(None)
        # As much as a timed run sends.
        plain = next(result for result in self._results if result["name"] == "dispatch bf16 by rank")
        sent = max(plain["net_bytes"] * self._options.calls, 1)
        rates = [native.plain_write_rate(peers.rank, peers.size, peers.all_gather, sent) for _ in range(3)]
        rate = reduce(statistics.median(rates)) / peers.size
        # A transport that posts from kernels has no plain writes, and gives 0.
        return {"path": native.network(), "plain_gb_per_s": round(rate / 1e9, 3) if rate else None}

    def run(self) -> dict[str, Any]:
        with self._session.exchange(self._options.num_sms) as exchange:
            for form in ("fp8", "bf16 to fp8"):
                self._dispatch(exchange, "rank", form)
            for layout in ("rank", "expert"):
                self._combines(exchange, layout, self._dispatch(exchange, layout, "bf16"))
            network = self._network(exchange)
            drawn = sweep.calls(self._session, exchange, self._baseline) if self._options.plot else None
        return self._session.describe(exchange) | {
            "baseline": self._baseline and self._baseline.name,
            "network": network,
            "operations": self._results,
            "plot": drawn,
            "verified": all(result["verified"] for result in self._results) and sweep.verified(drawn),
        }

    def _dispatch(self, exchange: Exchange, layout: str, form: str) -> Dispatched:
        inputs, baseline = self._inputs, self._baseline
        quantize = "fp8" if form == "bf16 to fp8" else None
        matrices = inputs.matrices(form)
        x = (matrices[0].view(torch.float8_e4m3fn), matrices[1]) if form == "fp8" else inputs.x
        routing = (inputs.topk_idx, inputs.weights)
        right = self._verifier.dispatch_by_rank if layout == "rank" else self._verifier.dispatch_by_expert

        def plain() -> object:
            assert baseline is not None
            return baseline.dispatch(
                inputs.matrices(form) if quantize else matrices, *routing, layout == "expert"
            )

        got: Dispatched = self._measure(
            f"dispatch {form} by {layout}",
            exchange,
            lambda: exchange.dispatch(x, *routing, layout=layout, quantize=quantize),
            lambda got: right(got, form),
            lambda got: (len(got.x), _row_bytes(*matrices)),
            plain if baseline else None,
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

        with self._session.exchange(self._options.num_sms, direct_bytes=y.nbytes) as direct:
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
        session, options = self._session, self._options
        session.announce(len(self._results) + 1, _OPERATIONS, name)
        result, moved = session.count(exchange, call)
        verified = right(result)
        microseconds = session.time(call, options.calls, options.runs)
        # Once more, now that the rings and flags have been used.
        verified &= right(call())
        exchange.synchronize()
        rows, row_bytes = size(result)
        rate = reduce(rows) / options.ranks * row_bytes / microseconds / 1e3
        self._results.append(
            {
                "name": name,
                "us": round(microseconds, 1),
                "gb_per_s": round(rate, 2),
                "gb_per_s_per_sm": round(rate / exchange.num_sms, 3) if session.on_gpu else None,
                "link_bytes": round(moved["link_bytes"]),
                "least_link_bytes": round(self._remote_rows(range(options.ranks)) * row_bytes),
                "net_bytes": round(moved["net_bytes_sent"]),
                "least_net_bytes": round(self._remote_rows(exchange.nodes) * row_bytes),
                "net_writes": moved["net_writes"],
                "baseline_us": plain and round(session.time_baseline(plain), 1),
                "verified": on_all_ranks(verified),
            }
        )
        return result
