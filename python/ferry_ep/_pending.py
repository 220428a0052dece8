"""A call between its halves. Either half may be eager or compiled."""

from typing import Any, Generic, TypeVar

import torch

from . import _handles
from ._calls import Calls
from ._eager import Eager
from ._ops import Traced
from ._requests import CombineCall, DispatchCall, Issuer
from ._results import Route, dispatched

Result = TypeVar("Result")


class Issuers:
    def __init__(self, calls: Calls) -> None:
        self._eager = Eager(calls)
        # A compiled backward pass saves the handle, which it cannot do with an inference tensor.
        with torch.inference_mode(False):
            self._traced = Traced(_handles.wrap(calls))

    def current(self) -> Issuer:
        # A dispatch mode, such as selective activation checkpointing, sees only ops.
        as_ops = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0
        return self._traced if as_ops else self._eager


class Pending(Generic[Result]):
    """A call whose send half is queued. It must be received before the fourth call after it starts."""

    def __init__(
        self, issuers: Issuers, call: DispatchCall | CombineCall, sent: torch.Tensor, route: Route | None
    ) -> None:
        self._issuers, self._grad_enabled = issuers, torch.is_grad_enabled()
        if isinstance(call, DispatchCall) and call.routing is not None:
            call = call._replace(routing=call.routing.detach())  # Its shape is read again.
        self._held: tuple[DispatchCall | CombineCall, torch.Tensor, Route | None] | None = (call, sent, route)

    def receive(self) -> Result:
        """Queues the receive half on the current stream, and returns what the whole call would."""
        if self._held is None:
            raise ValueError("this call was received already; keep what the first receive returned")
        call, sent, route = self._held
        if torch.is_grad_enabled() != self._grad_enabled and any(
            isinstance(value, torch.Tensor) and value.requires_grad for value in call
        ):
            mode = "enabled" if self._grad_enabled else "disabled"
            raise ValueError(
                f"this call was sent with gradients {mode}, and an argument needs one; receive it in the "
                "same mode, or detach the argument"
            )
        issuer = self._issuers.current()
        result: Any
        if isinstance(call, DispatchCall):
            result = dispatched(call, issuer.dispatch(call, sent), route)
        else:
            result = issuer.combine(call, sent)[0]
        self._held = None
        received: Result = result
        return received
