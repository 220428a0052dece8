"""Calls inside `torch.compile`, as custom ops.

An op takes the fields of its call and of its route, the exchange's handle, and the handle of the send half if
it is a receive half. That half takes all the fields again, which ties it into autograd and keeps the compiler
from reusing the arguments' memory between the halves.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, get_type_hints

import torch
from torch._C import _len_torch_dispatch_stack
from torch._higher_order_ops import effects
from torch.compiler import is_dynamo_compiling

from . import _autograd, _handles, _outputs
from ._arguments import as_matrix
from ._requests import Call, CombineCall, Combined, DispatchCall, PieceMapCall
from ._results import Dispatched, Route, RouteShape

_SCHEMA_TYPES: Final = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    int: "SymInt",
    Any: "SymInt?",  # The rows of a route.
    str: "str",
    str | None: "str?",
    bool: "bool",
}
# Inductor's own CUDA graphs allow no memory that outlives an op and is not its output, as a route's does.
_TAGS: Final[dict[str, Any]] = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)


def tracing() -> bool:
    """Whether calls must be ops. A dispatch mode, such as selective checkpointing, sees nothing else."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0


class Traced:
    """Makes calls as ops. Given the handle from `send`, `dispatch` or `combine` is the receive half."""

    def __init__(self, backend: torch.Tensor) -> None:
        self._backend = backend

    def send(self, call: Call) -> torch.Tensor:
        op = torch.ops.ferry.send_dispatch if isinstance(call, DispatchCall) else torch.ops.ferry.send_combine
        sent: torch.Tensor = op(*_flatten(call), self._backend, None)
        return sent

    def balance(self, call: DispatchCall, ranks: int, own_experts: int) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ops.ferry.balance(ranks, own_experts, *_flatten(call), self._backend, None))

    def map_pieces(self, call: PieceMapCall) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ops.ferry.map_pieces(*call, self._backend))

    def dispatch(self, call: DispatchCall, sent: torch.Tensor | None = None) -> Dispatched:
        if call.route.shape.rows is None:
            # Inductor cannot order an op whose output size depends on the data.
            torch._dynamo.graph_break(
                msg="capacity is None, so dispatch waits on the host; pass it or a route"
            )
        return _dispatched(call, torch.ops.ferry.dispatch(*_flatten(call), self._backend, sent))

    def combine(self, call: CombineCall, sent: torch.Tensor | None = None) -> Combined:
        out, scalars = torch.ops.ferry.combine(*_flatten(call), self._backend, sent)
        return out, None if call.scalars is None else scalars

    def public_result(self, call: Call, sent: torch.Tensor | None) -> Any:
        return self.dispatch(call, sent) if isinstance(call, DispatchCall) else self.combine(call, sent)[0]


def _flatten(call: Call) -> list[Any]:
    _, *fields = call
    return [*fields, *call.route.shape, call.route._plan]


def _unflatten(kind: Any, arguments: Sequence[Any]) -> Any:
    count = len(kind._fields) - 1
    *shape, plan, _, _ = arguments[count:]
    return kind(Route(plan, RouteShape(*shape)), *arguments[:count])


def _has(call: DispatchCall) -> tuple[bool, ...]:
    """Which of the fields of `Dispatched` the op returns."""
    new, scaled = call.routing is not None, call.scales is not None or call.quantize is not None
    counted, by_rank = new or call.counted, call.route.shape.layout == "rank"
    return True, scaled, call.weights is not None, counted and by_rank, counted, counted, new


def _dispatched(call: DispatchCall, tensors: Sequence[torch.Tensor]) -> Dispatched:
    values: list[Any] = [tensor if has else None for tensor, has in zip(tensors, _has(call), strict=True)]
    x, scales, weights, topk_idx, counts, overflow, plan = values
    # Dynamo 2.11 cannot return what `_replace` makes.
    layout, tokens, num_topk, _, *rest = call.route.shape
    shape: Any = layout, tokens, num_topk, x.shape[-2], *rest
    route = call.route if plan is None else Route(plan, RouteShape(*shape), None, call.route.replicas)
    return Dispatched(x, scales, weights, topk_idx, counts, overflow, route)


def _laid_out(field: str, value: Any) -> Any:
    """The compiler may give a tensor other strides than it had when it was checked."""
    if not isinstance(value, torch.Tensor):
        return value
    return as_matrix(value) if field in ("x", "y", "scales") else value.contiguous()


def _real_call(kind: Any, arguments: Sequence[Any]) -> Any:
    return kind._make(map(_laid_out, kind._fields, _unflatten(kind, arguments)))


def _run_fake(call: Call) -> Sequence[torch.Tensor | None]:
    shape = call.route.shape
    if isinstance(call, CombineCall):
        scalars = None if call.scalars is None else call.scalars.new_empty((shape.tokens, shape.num_topk))
        return call.y.new_empty((shape.tokens, call.y.shape[-1])), scalars
    rows: Any = torch.library.get_ctx().new_dynamic_size() if shape.rows is None else shape.rows
    x_shape, dtype = _outputs.x_form(call, rows)
    makers: list[Callable[[], torch.Tensor]] = [
        lambda: call.x.new_empty(x_shape, dtype=dtype),
        lambda: _outputs.empty_scales(call, rows),
        lambda: _outputs.empty_weights(call, rows),
        lambda: _outputs.empty_topk_idx(call, rows),
        lambda: call.x.new_empty(shape.local_experts, dtype=torch.int32),
        lambda: call.x.new_empty(1, dtype=torch.int32),
        _handles.blank,
    ]
    return [make() if has else None for make, has in zip(makers, _has(call), strict=True)]


@functools.cache
def _patch_inductor(op: Any) -> None:
    """Inductor 2.11 files the order of effects under buffers' names, seeks it under operations', and so
    loses it. This files it again. Importing Inductor takes seconds, so it waits until `op` is traced.
    """
    if not (2, 10) <= tuple(map(int, torch.__version__.split(".")[:2])) < (2, 16):
        return
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    fallback = lowering.fallback_handler(op)

    def lower(*arguments: Any) -> Any:
        graph, first = V.graph, len(V.graph.operations)
        result = fallback(*arguments)
        if (previous := graph.effectful_ops.get(effects._EffectType.ORDERED)) is not None:
            for operation in graph.operations[first:]:
                graph.additional_buffer_deps[operation.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[op] = lower


def _declared(hints: dict[str, Any]) -> str:
    return ", ".join(f"{_SCHEMA_TYPES[hint]} {field}" for field, hint in hints.items() if field != "route")


def _register(
    name: str, kind: type, results: int, real: Callable[..., Any], fake: Callable[..., Any], first: str = ""
) -> Any:
    """`first` declares the arguments that come before those of the call."""

    def patch_and_fake(*arguments: Any) -> Any:
        _patch_inductor(overload)
        return fake(*arguments)

    inputs = _declared(get_type_hints(kind) | get_type_hints(RouteShape))
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    schema = f"({first}{inputs}, Tensor? plan, Tensor backend, Tensor? sent) -> {returns}"
    op = torch.library.custom_op(f"ferry::{name}", real, mutates_args=(), schema=schema, **_TAGS)
    op.register_fake(patch_and_fake)
    overload = getattr(torch.ops.ferry, name).default
    # A collective must not be dropped, merged, repeated or reordered. Torch has no public way to say so.
    effects._register_effectful_op(overload, effects._EffectType.ORDERED)
    return op


def _define(name: str, kind: type[DispatchCall] | type[CombineCall], results: int) -> Any:
    """An op with one result is a send half."""

    def without_none(tensors: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor, ...]:
        return tuple(_handles.blank() if tensor is None else tensor for tensor in tensors)

    def real(*arguments: Any) -> Any:
        backend, sent = _handles.unwrap(arguments[-2]), arguments[-1]
        call = _real_call(kind, arguments)
        if results == 1:
            return backend.launcher.wrap(backend.start(call, True).hold(False))
        receive = backend.launcher.receive
        result = backend.start(call).result if sent is None else receive(_handles.unwrap(sent))
        if kind is CombineCall:
            return without_none(result)
        plan = None if call.routing is None else backend.launcher.wrap(result.route._plan)
        tensors = result.x, result.scales, result.weights, result.topk_idx, result.counts, result.overflow
        return without_none([*tensors, plan])

    def fake(*arguments: Any) -> Any:
        return _handles.blank() if results == 1 else without_none(_run_fake(_unflatten(kind, arguments)))

    return _register(name, kind, results, real, fake)


def _balance(ranks: int, own_experts: int, *arguments: Any) -> Any:
    return _handles.unwrap(arguments[-2]).balance(_real_call(DispatchCall, arguments), ranks, own_experts)


def _fake_balance(ranks: int, own_experts: int, *arguments: Any) -> Any:
    return _outputs.empty_plan(_unflatten(DispatchCall, arguments), ranks, own_experts)


def _define_map_pieces() -> None:
    """It is local, so the compiler is free to move it."""

    def real(*arguments: Any) -> Any:
        return _handles.unwrap(arguments[-1]).map_pieces(PieceMapCall._make(arguments[:-1]))

    schema = f"({_declared(get_type_hints(PieceMapCall))}, Tensor backend) -> (Tensor, Tensor)"
    op = torch.library.custom_op("ferry::map_pieces", real, mutates_args=(), schema=schema, **_TAGS)
    op.register_fake(lambda *arguments: _outputs.empty_piece_map(PieceMapCall._make(arguments[:-1])))


def _after_dispatch(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    call = _unflatten(DispatchCall, inputs)
    constants = _autograd.after_dispatch(ctx, Traced(inputs[-2]), call, _dispatched(call, output))
    ctx.mark_non_differentiable(*constants, output[1], *output[3:])


def _after_combine(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    _autograd.after_combine(ctx, Traced(inputs[-2]), _unflatten(CombineCall, inputs))
    ctx.mark_non_differentiable(output[1])


def _of_dispatch(ctx: Any, rows: torch.Tensor, _scales: Any, weights: torch.Tensor, *_: Any) -> Any:
    return _autograd.of_dispatch(ctx, rows, weights)


_register("balance", DispatchCall, 3, _balance, _fake_balance, "int ranks, int own_experts, ")
_define_map_pieces()
_define("send_dispatch", DispatchCall, 1)
_define("send_combine", CombineCall, 1)
_define("dispatch", DispatchCall, 7).register_autograd(_of_dispatch, setup_context=_after_dispatch)
_define("combine", CombineCall, 2).register_autograd(_autograd.of_combine, setup_context=_after_combine)
