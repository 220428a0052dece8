"""One rank's part of `ferry bench --decode`: small batches in the masked layout, checked and timed."""

import dataclasses
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

import torch
import torch.distributed as dist

from .. import Dispatched, Error, Exchange, PeerError, Pending, _group
from .baseline import Baseline
from .session import Session, on_all_ranks

_SMS: Final = 16
_BATCHES: Final = (1, 16)  # Timed in addition to --tokens.
_REPLAYS_PER_CALL: Final = 10
_DELAY_CYCLES: Final = 3_000_000


class _Batch:
    """One size of batch on one exchange, with the experts' output for it."""

    def __init__(self, session: Session, exchange: Exchange, tokens: int) -> None:
        self._nodes, self._verifier = exchange.nodes, session.verifier(tokens)
        inputs = self._verifier.inputs
        self.arguments = (inputs.x, inputs.topk_idx, inputs.weights)
        self.layout: dict[str, Any] = {"layout": "masked", "capacity": session.options.ranks * tokens}
        got = exchange.dispatch(*self.arguments, **self.layout)
        self.route, self.weights = got.route, got.weights
        self.y = torch.empty_like(got.x)
        self.y[_used(got)] = self._verifier.run_experts(_compact(got))

    def correct(self, result: Dispatched | torch.Tensor) -> bool:
        if isinstance(result, torch.Tensor):
            return self._verifier.combine(result, True, self._nodes)
        row_format = "bf16" if result.scales is None else "bf16 to fp8"
        return self._verifier.dispatch_by_expert(_compact(result), row_format)


def _used(got: Dispatched) -> torch.Tensor:
    return torch.arange(got.x.shape[1], device=got.x.device) < got.counts[:, None]


def _compact(got: Dispatched) -> Dispatched:
    """The same rows in the expert layout."""
    used = _used(got)
    x = got.x.view(torch.uint8)[used].view(got.x.dtype)
    scales, weights = (None if each is None else each[used] for each in (got.scales, got.weights))
    return dataclasses.replace(got, x=x, scales=scales, weights=weights)


@dataclass
class _Halves:
    """An operation whose send and receive halves are timed apart, and their samples."""

    name: str
    exchange: Exchange
    batch: _Batch
    send: Callable[[], Pending[Any]]
    sends: list[float] = field(default_factory=list)
    receives: list[float] = field(default_factory=list)


class Decode:
    def __init__(self, session: Session) -> None:
        self._session, self._options = session, session.options
        self._all_sms = None
        self._sms = self._options.num_sms
        if session.on_gpu:
            self._all_sms = torch.cuda.get_device_properties(session.device).multi_processor_count
            self._sms = self._sms or min(_SMS, self._all_sms // session.ranks_per_gpu)

    def run(self) -> dict[str, Any]:
        session, options, tokens = self._session, self._options, self._options.tokens
        halves: list[dict[str, Any]] = []
        floor = None
        sizes = session.plot_sizes() if options.plot else [*(n for n in _BATCHES if n < tokens), tokens]
        with session.exchange(self._sms) as exchange:
            across = max(exchange.nodes) > 0
            # Across nodes a receive half needs its peers' too, so the ranks cannot take turns.
            if not across:
                session.print_progress(1, 2, "halves")
                halves, floor = self._halves(exchange)
            session.print_progress(2 - across, 2 - across, "round trips")
            round_trips = [
                self._round_trip(exchange, size, rank_partials)
                for size in sizes
                for rank_partials in ((False, True) if across else (False,))
            ]
        baseline = Baseline(session) if options.plot and options.baseline else None
        times = [self._point(trip, baseline) for trip in round_trips]
        return session.describe(exchange) | {
            "baseline": baseline and baseline.name,
            "halves_num_sms": self._all_sms,
            "halves": halves,
            "floor": floor,
            "round_trips": round_trips,
            "plot": session.plot_data(exchange, times) if options.plot else None,
            "verified": all(result["verified"] for result in halves + round_trips),
        }

    def _point(self, trip: dict[str, Any], baseline: Baseline | None) -> dict[str, Any]:
        """A round trip for the plot, with the baseline's time."""
        name = "round trip, rank partials" if trip["rank_partials"] else "round trip"
        point = {"name": name, "baseline_us": None} | {key: trip[key] for key in ("tokens", "us", "verified")}
        if baseline and not trip["rank_partials"]:
            inputs = self._session.verifier(trip["tokens"]).inputs
            (y,), _ = baseline.dispatch([inputs.x], inputs, True)
            point["baseline_us"] = self._session.time_baseline(
                lambda: baseline.combine(
                    y, baseline.dispatch(inputs.matrices("bf16 to fp8"), inputs, True)[1]
                )
            )
        return point

    def _halves(self, exchange: Exchange) -> tuple[list[dict[str, Any]], dict[str, float] | None]:
        session, options, sms = self._session, self._options, self._all_sms
        staged = _Batch(session, exchange, options.tokens)

        def dispatch(name: str, quantize: str | None) -> _Halves:
            how: dict[str, Any] = staged.layout | {"quantize": quantize, "num_sms": sms}
            return _Halves(name, exchange, staged, lambda: exchange.send_dispatch(*staged.arguments, **how))

        rows = staged.y, staged.route, staged.weights
        operations = [
            dispatch("dispatch bf16 to fp8", "fp8"),
            dispatch("dispatch bf16", None),
            _Halves("combine", exchange, staged, lambda: exchange.send_combine(*rows, num_sms=sms)),
        ]
        empty: list[float] = []
        kernel: list[float] = []
        for _ in range(options.calls * options.runs):
            for operation in operations:
                self._take_turns(operation)
            if session.on_gpu:
                self._in_turn(lambda: None, empty)
                self._in_turn(lambda: torch.cuda._sleep(0), kernel)
        results = [self._summary(operation) for operation in operations]
        return results, {"empty_us": _median(empty), "kernel_us": _median(kernel)} if empty else None

    def _take_turns(self, operation: _Halves) -> Any:
        pending = self._in_turn(operation.send, operation.sends)
        try:
            result = self._in_turn(pending.receive, operation.receives)
            operation.exchange.synchronize()
        except PeerError as error:
            raise Error(
                f"{error}. The ranks cannot take turns outside low-latency mode; lower --tokens"
            ) from error
        return result

    def _in_turn(self, call: Callable[[], Any], samples: list[float]) -> Any:
        """Times the call on one rank after another, so that each has the device to itself."""
        results = []
        for turn in range(self._options.ranks):
            if turn == self._session.rank:
                if self._session.on_gpu:
                    # The GPU stays busy while the host queues the call, which keeps the launch time out.
                    torch.cuda._sleep(_DELAY_CYCLES)
                samples.append(self._session.clock(lambda: results.append(call())))
            dist.barrier()
        return results.pop()

    def _summary(self, operation: _Halves) -> dict[str, Any]:
        result, moved = self._session.count(operation.exchange, lambda: self._take_turns(operation))
        send, receive = _median(operation.sends), _median(operation.receives)
        return {
            "name": operation.name,
            "send_us": send,
            "receive_us": receive,
            "us": round(send + receive, 1),
            "link_bytes": round(moved["link_bytes"]),
            "verified": on_all_ranks(operation.batch.correct(result)),
        }

    def _round_trip(self, exchange: Exchange, tokens: int, rank_partials: bool) -> dict[str, Any]:
        session, calls = self._session, self._options.calls
        batch = _Batch(session, exchange, tokens)
        results: list[Any] = []

        def queue() -> None:
            got = exchange.dispatch(*batch.arguments, **batch.layout, quantize="fp8")
            results[:] = got, exchange.combine(batch.y, got.route, got.weights, rank_partials=rank_partials)

        _, moved = session.count(exchange, queue)
        verified = all(map(batch.correct, results))
        replay: Callable[[], None] = queue
        if session.on_gpu:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                queue()
            replay, calls = graph.replay, calls * _REPLAYS_PER_CALL
        microseconds = session.time(replay, calls, self._options.runs)
        # The outputs are cleared, so that the check sees what the last replay wrote.
        results[0].scales.zero_()
        results[1].zero_()
        replay()
        verified &= all(map(batch.correct, results))
        exchange.synchronize()
        return {
            "tokens": tokens,
            "rank_partials": rank_partials,
            "us": round(microseconds, 1),
            "link_bytes": round(moved["link_bytes"]),
            "net_bytes": round(moved["net_bytes_sent"]),
            "net_writes": moved["net_writes"],
            "verified": on_all_ranks(verified),
        }


def _median(samples: list[float]) -> float:
    """The median of all ranks' samples."""
    gathered = _group.adapt(None).all_gather(samples)
    return round(float(statistics.median(sample for theirs in gathered for sample in theirs)), 1)
