"""What follows a dispatch: its outputs, its repeats, and its combines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ferry_ep._calls import Calls, Flight
from ferry_ep._gradients import carrier
from ferry_ep._native import Output
from ferry_ep._requests import CombineCall, Combined, DispatchCall


class Received(NamedTuple):
    route: "Route"
    flight: Flight
    x: torch.Tensor
    scales: torch.Tensor | None
    weights: torch.Tensor | None
    side: torch.Tensor | None
    host_counts: list[int] | None  # If the host waited. Otherwise they are on the device.

    @property
    def rows(self) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        return self.x if self.scales is None else (self.x, self.scales)

    @property
    def unexpected(self) -> bool:
        """Whether on any rank the ids did not give its `expected_ranks`."""
        return self.flight.unexpected

    def output(self, what: Output) -> torch.Tensor:
        return self.flight.made[what]

    def tensors(self) -> list[torch.Tensor | None]:
        return [*self.flight.made.values(), self.side]

    def device_counts(self) -> torch.Tensor:
        if self.host_counts is None:
            return self.output(Output.COUNTS)
        return on_host(self.host_counts, torch.int32, self.x.is_cuda).to(self.x.device, non_blocking=True)


def on_host(values: list[int], dtype: torch.dtype, pinned: bool) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=pinned and len(values) > 0)


@dataclass(slots=True, eq=False)
class Route:
    calls: Calls
    plan: torch.Tensor | None  # None until a split dispatch is received.
    layout: str
    tokens: int
    width: int  # The columns of the routing.
    rows: int  # In the masked layout, of each expert.
    local_experts: int
    cells: int
    wide_ids: bool = False
    origin: Any = None  # With `enable_shrink`, what it takes to make the route again.

    @classmethod
    def masked(cls, flight: Flight) -> "Route":
        call = flight.call
        tokens, width = call.routing.shape
        return cls(
            flight.calls, flight.plan, "masked", tokens, width, call.capacity, call.local_experts, width
        )

    def receive(self, flight: Flight) -> None:
        """The second half of its dispatch."""
        self.plan = self.calls.receive(flight).plan

    def planned(self) -> torch.Tensor:
        if self.plan is None:
            raise ValueError("handle is from a dispatch that has not been received; call its hook first")
        return self.plan

    def repeat(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        side: torch.Tensor | None = None,
        **options: Any,
    ) -> Received:
        second = side if scales is None else scales
        fields = (x, weights, second, None, self.planned(), self.layout, self.rows, self.local_experts)
        call = DispatchCall(*fields, self.cells, zero_unused=False, wide_ids=self.wide_ids, **options)
        return self.received(self.calls.run(Flight(self.calls, call)), side, scales is None, None)

    def received(
        self, flight: Flight, side: torch.Tensor | None, as_scales: bool, counts: list[int] | None
    ) -> Received:
        """Sends `side` after the rows, unless it took the place of their scales."""
        made = flight.made
        scales = made.get(Output.SCALES)
        if side is not None and as_scales:
            scales, side = None, scales
        elif side is not None:
            side = self.repeat(side, num_sms=flight.call.num_sms).x
        return Received(self, flight, made[Output.X], scales, made.get(Output.WEIGHTS), side, counts)

    def flag_heard(self) -> bool:
        """Whether any rank passed `flag` to the last call, a combine. It waits for the device."""
        return self.calls.native.flag_heard()

    def combining(
        self,
        y: torch.Tensor,
        weights: torch.Tensor | None = None,
        scalars: torch.Tensor | None = None,
        **options: Any,
    ) -> Flight:
        """A combine that is not yet queued. `options` are fields of `CombineCall`."""
        call = CombineCall(y, weights, self.planned(), self.tokens, scalars, self.width, **options)
        return Flight(self.calls, call)

    def combining_choices(
        self, y: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, **options: Any
    ) -> Flight:
        """A low-latency combine that is not yet queued: the rows for `ids`, weighted and rounded once."""
        return self.combining(y, weights, summation="once", rank_partials=True, topk_idx=ids, **options)

    def copy_rows_if_needed(self, flight: Flight, always: bool = False) -> None:
        """Makes the send half of such a combine the last to read its rows, as upstream's is."""
        if always or self.calls.reads_late(flight, self.rows // len(self.calls.native.nodes())):
            y = flight.call.y
            flight.copy, flight.copies_always = self.calls.empty_rows(y, y.shape, y.dtype), always
            flight.args = None

    def combine(
        self,
        y: torch.Tensor,
        scalars: torch.Tensor | None = None,
        biases: Sequence[torch.Tensor] = (),
        **options: Any,
    ) -> Combined:
        if scalars is not None and options.get("summation") in ("once", "flat"):
            # These take no scalars.
            return (
                self.combine(y, None, biases, **options)[0],
                self.combine(carrier(scalars, 1), scalars, num_sms=options["num_sms"])[1],
            )
        options.update(zip(("bias", "second_bias"), biases, strict=False))
        made = self.calls.run(self.combining(y, None, scalars, **options)).made
        return made[Output.X], made.get(Output.WEIGHTS)
