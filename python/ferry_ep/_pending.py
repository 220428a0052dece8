"""A call between its halves. Either half may be eager or compiled."""

from typing import Any, Generic, TypeVar

import torch

from . import _handles, _ops
from ._autograd import public_result
from ._backend import Backend
from ._requests import Call, DispatchCall

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """A call whose send half is queued. It must be received before the fourth call after it starts."""

    def __init__(self, backend: Backend, traced: _ops.Traced, call: Call, sent: torch.Tensor) -> None:
        self._backend, self._traced, self._grad_enabled = backend, traced, torch.is_grad_enabled()
        self._held: tuple[Call, torch.Tensor] | None = call, sent

    def receive(self) -> Result:
        """Queues the receive half on the current stream, and returns what the whole call would."""
        if self._held is None:
            raise ValueError("this call was received already; keep what the first receive returned")
        call, sent = self._held
        if torch.is_grad_enabled() != self._grad_enabled and any(
            isinstance(value, torch.Tensor) and value.requires_grad for value in call
        ):
            mode = "enabled" if self._grad_enabled else "disabled"
            raise ValueError(
                f"this call was sent with gradients {mode}, and an argument needs one; receive it in the "
                "same mode, or detach the argument"
            )
        result: Any
        if _ops.tracing():
            result = self._traced.public_result(call, sent)
        else:
            result = self._backend.receive(_handles.unwrap(sent))
            if isinstance(call, DispatchCall) and call.routing is not None:
                result.route._plan = sent
            result = public_result(self._backend, call, result)
        self._held = None
        received: Result = result
        return received
