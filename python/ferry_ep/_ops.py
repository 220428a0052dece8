"""Calls inside `torch.compile`, as custom ops.

An op takes the fields of its call, the exchange's handle, and the handle of the send half if it is a receive
half. That half takes all the fields again, which ties it into autograd and keeps the compiler from reusing
the arguments' memory between the halves.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, get_type_hints

import torch

from . import _gradients, _handles, _ordering, _outputs
from ._arguments import as_matrix
from ._calls import Calls
from ._requests import CombineCall, Combined, DispatchCall, Outputs

_SCHEMA_TYPES: Final = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    str: "str",
    str | None: "str?",
    bool: "bool",
}
# Inductor's own CUDA graphs allow no memory that outlives an op and is not its output, as a route's does.
_TAGS: Final[dict[str, Any]] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


class Traced:
    def __init__(self, exchange: torch.Tensor) -> None:
        self._exchange = exchange

    def send_dispatch(self, call: DispatchCall) -> torch.Tensor:
        sent: torch.Tensor = torch.ops.ferry.send_dispatch(*call, self._exchange, None)
        return sent

    def dispatch(self, call: DispatchCall, sent: torch.Tensor | None) -> Outputs:
        if call.capacity is None:
            # Inductor cannot order an op whose output size depends on the data.
            torch._dynamo.graph_break(
                msg="capacity is None, so dispatch waits on the host; pass it or a route"
            )
        return _present(call, torch.ops.ferry.dispatch(*call, self._exchange, sent))

    def send_combine(self, call: CombineCall) -> torch.Tensor:
        sent: torch.Tensor = torch.ops.ferry.send_combine(*call, self._exchange, None)
        return sent

    def combine(self, call: CombineCall, sent: torch.Tensor | None) -> Combined:
        out, scalars = torch.ops.ferry.combine(*call, self._exchange, sent)
        return out, None if call.scalars is None else scalars


class _Fake:
    """What the ops return while they are traced."""

    def send_dispatch(self, call: DispatchCall) -> torch.Tensor:
        return _handles.blank()

    def dispatch(self, call: DispatchCall, sent: torch.Tensor | None) -> Outputs:
        rows: Any = torch.library.get_ctx().new_dynamic_size() if call.capacity is None else call.capacity
        shape, dtype = _outputs.x_form(call, rows)
        makers: list[Callable[[], torch.Tensor]] = [
            lambda: call.x.new_empty(shape, dtype=dtype),
            lambda: _outputs.empty_weights(call, rows),
            lambda: _outputs.empty_scales(call, rows),
            lambda: _outputs.empty_topk_idx(call, rows),
            lambda: call.x.new_empty(call.local_experts, dtype=torch.int32),
            lambda: call.x.new_empty(1, dtype=torch.int32),
            _handles.blank,
        ]
        return Outputs._make(make() if has else None for make, has in zip(makers, _has(call), strict=True))

    def send_combine(self, call: CombineCall) -> torch.Tensor:
        return _handles.blank()

    def combine(self, call: CombineCall, sent: torch.Tensor | None) -> Combined:
        scalars = None if call.scalars is None else call.scalars.new_empty((call.tokens, call.width))
        return call.y.new_empty((call.tokens, call.y.shape[-1])), scalars


def _has(call: DispatchCall) -> tuple[bool, ...]:
    """Which of the `Outputs` the call has."""
    new, scaled = call.plan is None, call.scales is not None or call.quantize is not None
    counted = new or call.counted
    return True, call.weights is not None, scaled, counted and call.layout == "rank", counted, counted, new


def _present(call: DispatchCall, tensors: Sequence[torch.Tensor]) -> Outputs:
    values: list[Any] = [tensor if has else None for tensor, has in zip(tensors, _has(call), strict=True)]
    return Outputs(*values)


def _laid_out(field: str, value: Any) -> Any:
    """The compiler may give a tensor other strides than it had when it was checked."""
    if not isinstance(value, torch.Tensor):
        return value
    return as_matrix(value) if field in ("x", "y", "scales") else value.contiguous()


def _define(name: str, kind: type[DispatchCall] | type[CombineCall], results: int) -> Any:
    """The op that runs the method `name` of the exchange's `Calls`."""

    def run(issuer: Calls | _Fake, fields: Iterable[Any], sent: torch.Tensor | None) -> Any:
        method, call = getattr(issuer, name), kind(*fields)
        if results == 1:
            return method(call)
        # An op cannot return None.
        return tuple(_handles.blank() if tensor is None else tensor for tensor in method(call, sent))

    def real(*arguments: Any) -> Any:
        *fields, exchange, sent = arguments
        return run(_handles.unwrap(exchange), map(_laid_out, kind._fields, fields), sent)

    def fake(*arguments: Any) -> Any:
        _ordering.mend_inductor(overload)
        return run(_Fake(), arguments[:-2], arguments[-1])

    inputs = ", ".join(f"{_SCHEMA_TYPES[hint]} {field}" for field, hint in get_type_hints(kind).items())
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    schema = f"({inputs}, Tensor exchange, Tensor? sent) -> {returns}"
    op = torch.library.custom_op(f"ferry::{name}", real, mutates_args=(), schema=schema, **_TAGS)
    op.register_fake(fake)
    overload = getattr(torch.ops.ferry, name).default
    _ordering.declare_ordered(overload)
    return op


def _after_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    *fields, ctx.exchange, _ = inputs
    call = DispatchCall(*fields)
    ctx.mark_non_differentiable(*_gradients.after_dispatch(ctx, call, _present(call, output)), *output[2:])


def _after_combine(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    *fields, ctx.exchange, _ = inputs
    _gradients.after_combine(ctx, CombineCall(*fields))
    ctx.mark_non_differentiable(output[1])


def _for_all_inputs(ctx: Any, gradients: _gradients.Gradients) -> tuple[torch.Tensor | None, ...]:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _of_dispatch(ctx: Any, rows: torch.Tensor, weights: torch.Tensor, *_: Any) -> Any:
    return _for_all_inputs(ctx, _gradients.of_dispatch(ctx, Traced(ctx.exchange), rows, weights))


def _of_combine(ctx: Any, tokens: torch.Tensor, _: Any) -> Any:
    return _for_all_inputs(ctx, _gradients.of_combine(ctx, Traced(ctx.exchange), tokens))


_define("send_dispatch", DispatchCall, 1)
_define("send_combine", CombineCall, 1)
_define("dispatch", DispatchCall, len(Outputs._fields)).register_autograd(
    _of_dispatch, setup_context=_after_dispatch
)
_define("combine", CombineCall, 2).register_autograd(_of_combine, setup_context=_after_combine)
