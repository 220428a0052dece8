"""The masks of `enable_shrink`, on Ferry's automatic exclusion.

Callers expect no exception, so the calls that a failure costs are void: a dispatch brings no rows, and a
combine gives NaN. Survivors learn of a failure in different layers. Those that are behind void their next
dispatches too, so that all meet again in the same one.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Final, TypeVar

import torch

from ferry_ep import PeerError, _checks
from ferry_ep._calls import Flight
from ferry_ep._native import Output
from ferry_ep._requests import DispatchCall

from . import _arguments
from ._link import Link
from ._routes import Route

_VOID: Final = -1
Result = TypeVar("Result")


class Masks:
    def __init__(self, link: Link) -> None:
        self._link = link
        with torch.inference_mode(False):
            # On the device, so that graphs follow it.
            self._flags = torch.zeros(link.ranks, dtype=torch.bool, device=link.device)
        self._masked: set[int] = set()
        self._excluded: set[int] = set()  # It follows `_masked` at the next dispatch.
        self._generation = 0
        self._steps = 0  # Since the ranks were last in step; negative while this one is behind.

    def update(self, rank: Any, masked: bool) -> None:
        if not 0 <= _checks.integer("rank_to_mask", rank) < self._link.ranks:
            raise ValueError(f"rank_to_mask is {rank}; use a rank from 0 to {self._link.ranks - 1}")
        (self._masked.add if masked else self._masked.discard)(int(rank))
        self._flags[rank].fill_(masked)

    def clean(self) -> None:
        self._masked.clear()
        self._flags.zero_()

    def query(self, status: Any) -> None:
        link = self._link
        _arguments.typed("mask_status", status, link.device, (link.ranks,), "[ranks]", torch.int32)
        if not link.capturing():
            self.attempt(link.synchronize)
            self._note_exclusions()
        status.copy_(self._flags)

    def drops(self, ids: torch.Tensor, experts: int) -> torch.Tensor:
        """Which choices are on masked ranks: all, if this rank is masked itself."""
        link = self._link
        owners = (ids // -(-experts // link.ranks)).clamp_(0, link.ranks - 1)
        return self._flags[owners] | self._flags[link.rank]

    def dispatch(self, call: DispatchCall, split: bool, wait_ns: torch.Tensor | None) -> tuple[Flight, Route]:
        link = self._link
        if self._masked != self._excluded and self._steps >= 0 and not link.capturing():
            self._apply()
        started = self.step(lambda: link.dispatch_masked(call, split, wait_ns))
        flight, route = started or link.dispatch_nothing(call)
        route.generation = self._generation if started else _VOID
        return flight, route

    def step(self, action: Callable[[], Result]) -> Result | None:
        """Makes a call that needs no handle, again if it fails, unless it is void."""
        result = None
        while self._steps >= 0 and self._link.rank not in self._excluded:
            try:
                result = action()
                break
            except PeerError:
                self._recover()
        self._steps += 1
        return result

    def attempt(self, action: Callable[[], object], route: Route | None = None) -> bool:
        """Returns whether `action` ran, and was not void."""
        if self._link.rank in self._excluded or (route is not None and route.generation != self._generation):
            return False
        try:
            action()
        except PeerError:
            self._recover()
            return False
        return True

    def receive_dispatch(self, flight: Flight, route: Route) -> None:
        if not self.attempt(lambda: route.receive(flight), route):
            flight.made[Output.COUNTS].zero_()

    def combine(self, action: Callable[[], object], route: Route, out: torch.Tensor) -> None:
        if not self.attempt(action, route):
            out.fill_(0 if self._link.rank in self._excluded else math.nan)

    def _apply(self) -> None:
        self._note_exclusions()
        link, me = self._link, self._link.rank
        leaving, returning = self._masked - self._excluded, self._excluded - self._masked
        # If the others do not let this rank in, it stays masked.
        with contextlib.suppress(PeerError):
            if me in self._masked:
                link.exclude(self._masked)
            elif me in returning:
                link.include([me])
            else:
                if leaving:
                    link.exclude(leaving)
                if returning:
                    link.include(returning)
        self.clean()
        self._excluded.clear()
        self._note_exclusions()
        self._generation += 1
        self._steps = 0

    def _note_exclusions(self) -> None:
        excluded = self._link.excluded()
        if excluded != self._excluded:
            self._masked |= excluded - self._excluded
            self._excluded = excluded
            self._flags.zero_()[sorted(self._masked)] = True

    def _recover(self) -> None:
        """One of the link's exchanges has excluded the ranks at fault."""
        link = self._link
        self._generation += 1
        while True:
            self._note_exclusions()
            try:
                link.follow_exclusions()
                if link.rank not in self._excluded:
                    counts = link.all_to_all(torch.full((link.ranks, 2), self._steps, device=link.device))
                    link.synchronize()
                    self._steps -= int(counts[: link.ranks - len(self._excluded)].max())
                return
            except PeerError:
                continue  # Each time, one more rank is excluded.
