"""A public call between its halves. Either half may run eagerly or inside `torch.compile`."""

from typing import Any, Generic, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from . import _handles, _ops
from ._autograd import public_result
from ._backend import Backend
from ._native import PendingCall
from ._requests import Call, DispatchCall

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A call whose send half is queued. It must be received before the fourth call after it starts."""

    # After an eager send half, `PendingCall.make_public` sets these by their positions.
    __slots__ = ("_backend", "_call", "_grad_enabled", "_pending", "_sent", "_traced")

    def __init__(self, backend: Backend, traced: _ops.Traced, call: Call, sent: torch.Tensor) -> None:
        """For a traced send half, which has no `PendingCall` but only the handle `sent`."""
        self._backend, self._traced, self._grad_enabled = backend, traced, torch.is_grad_enabled()
        self._call: Call | None = call
        self._sent: Any = sent
        self._pending: PendingCall | None = None

    def receive(self) -> Result:
        """Queues the receive half on the current stream, and returns what the whole call would."""
        result: Result
        if (
            is_dynamo_compiling()
            or self._pending is None
            or (result := self._pending.receive_without_gradients(self)) is None
        ):
            result = self._receive()
        return result

    def _receive(self) -> Any:
        call, sent = self._call, self._sent
        if call is None:
            raise ValueError("this call was received already; keep what the first receive returned")
        tracking = torch.is_grad_enabled()
        if tracking is not self._grad_enabled and any(
            isinstance(value, torch.Tensor) and value.requires_grad for value in call
        ):
            mode = "enabled" if self._grad_enabled else "disabled"
            raise ValueError(
                f"this call was sent with gradients {mode}, and an argument needs one; receive it in the "
                "same mode, or detach the argument"
            )
        if _ops.tracing():
            result = self._traced.public_result(call, sent)
        else:
            result = self._backend.launcher.receive(_handles.unwrap(sent))
            if type(call) is DispatchCall and call.routing is not None:
                result.route._plan = sent
            result = public_result(self._backend, call, result, tracking)
        self._call = self._sent = self._pending = None
        return result
