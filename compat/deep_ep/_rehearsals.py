"""Low-latency calls whose arguments have the forms of an earlier call's, as in every layer of a model.

Checking and describing those arguments takes the host longer than the call takes the GPU. So a call that has
been made once is made again with only new addresses, and with outputs like those that it had.
"""

from collections.abc import Hashable
from typing import Any, Final, Generic, TypeVar

import torch

from ferry_ep import _native
from ferry_ep._calls import Flight
from ferry_ep._native import Output
from ferry_ep._requests import CombineCall, DispatchCall

from ._routes import Route

_MOST_FORMS: Final = 4096
Rehearsal = TypeVar("Rehearsal")


class Rehearsals(Generic[Rehearsal]):
    def __init__(self) -> None:
        self._by_form: dict[Hashable, Rehearsal] = {}

    def find(
        self, tensors: tuple[torch.Tensor, ...], settings: tuple[object, ...]
    ) -> tuple[Hashable | None, Rehearsal | None]:
        """The form of these arguments, and the rehearsal that has it."""
        try:
            form = settings, *[(each.shape, each.stride(), each.dtype, each.device) for each in tensors]
            found = self._by_form.get(form)
        except (AttributeError, RuntimeError, TypeError):
            return None, None  # The checks will say what is wrong.
        # A number in a tensor can change.
        steady = found is not None or not any(isinstance(each, torch.Tensor) for each in settings)
        return form if steady else None, found

    def add(self, form: Hashable, rehearsal: Rehearsal) -> None:
        if len(self._by_form) >= _MOST_FORMS:
            self._by_form.clear()
        self._by_form[form] = rehearsal


class RehearsedDispatch:
    """In the masked layout, of rows and ids alone. It holds no tensor."""

    def __init__(self, flight: Flight, x: torch.Tensor) -> None:
        assert isinstance(flight.args, _native.DispatchArgs)
        assert flight.block is not None
        self._calls, self._args, self._rest = flight.calls, flight.args, flight.call[4:]
        self._block_words = flight.block.needed_bytes() // 4
        self._rows = flight.made[Output.X].shape, flight.made[Output.X].dtype
        scales = flight.made.get(Output.SCALES)
        self._scales = None if scales is None else (scales.shape, scales.stride(), scales.dtype)
        self._copies = flight.call.x is not x

    @staticmethod
    def can_follow(flight: Flight) -> bool:
        """Not if the scales have padding that their shape does not show."""
        scales = flight.made.get(Output.SCALES)
        return scales is None or scales.untyped_storage().nbytes() == scales.nbytes

    def again(self, x: torch.Tensor, ids: torch.Tensor, split: bool) -> tuple[Flight, Route]:
        if self._copies:
            x, ids = (each.clone(memory_format=torch.contiguous_format) for each in (x, ids))
        calls, call = self._calls, DispatchCall(x, None, None, ids, *self._rest)
        flight = Flight(calls, call)
        made, words = flight.made, self._block_words
        memory = x.new_empty(words, dtype=torch.int32)
        flight.memory.append(memory)
        counts = made[Output.COUNTS] = x.new_empty(call.local_experts, dtype=torch.int32)
        rows = made[Output.X] = calls.empty_rows(x, *self._rows)
        scales = 0
        if self._scales is not None:
            shape, strides, dtype = self._scales
            made[Output.SCALES] = x.new_empty_strided(shape, strides, dtype=dtype)
            scales = made[Output.SCALES].data_ptr()
        flight.block = _native.Block(
            memory.data_ptr(), words * 4, (counts.data_ptr(), rows.data_ptr(), scales)
        )
        flight.args = self._args.again(x.data_ptr(), ids.data_ptr(), flight.stream, flight, flight.block)
        return flight, Route.masked(calls.start(flight, split))


class RehearsedCombine:
    """Rounded once, with the router's weights and no signals. It holds no tensor."""

    def __init__(self, flight: Flight) -> None:
        assert isinstance(flight.args, _native.CombineArgs)
        self._args, self._rest = flight.args, flight.call[3:-2]  # Up to the ids.
        self._copies = flight.copy is not None
        self._out = flight.made[Output.X].shape, flight.made[Output.X].dtype

    def again(
        self,
        y: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        route: Route,
        out: torch.Tensor | None,
        split: bool,
    ) -> Flight:
        calls, plan = route.calls, route.planned()
        fields: tuple[Any, ...] = y, weights, plan, *self._rest, ids
        flight = Flight(calls, CombineCall(*fields))
        out = flight.made[Output.X] = calls.empty_rows(y, *self._out) if out is None else out
        flight.scratch = y.new_empty((route.tokens, route.width), dtype=torch.float32)
        copy = 0
        if self._copies:
            flight.copy = calls.empty_rows(y, y.shape, y.dtype)
            copy = flight.copy.data_ptr()
        addresses = (
            y.data_ptr(),
            out.data_ptr(),
            weights.data_ptr(),
            ids.data_ptr(),
            flight.scratch.data_ptr(),
        )
        flight.args = self._args.again(*addresses, copy, flight.use(plan), flight.stream)
        return calls.start(flight, split)
