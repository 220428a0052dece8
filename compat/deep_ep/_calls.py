"""The whole calls of all buffers, with what DeepEP sends beside the rows.

A route names its backend, because as in DeepEP a handle also serves a later buffer of the same ranks.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ferry_ep import Dispatched, Route
from ferry_ep.backend import (
    Backend,
    CombineCall,
    Combined,
    DispatchCall,
    local_experts,
    memory_of,
    new_route,
    placeholder_rows,
)

from . import _first_window
from ._arguments import MaybeTensor, Rows


def experts_here(backend: Backend, experts: int) -> range:
    if experts % backend.ranks != 0:
        # Callers place such experts in different ways, so any guess would give some the wrong rows.
        raise ValueError(
            f"num_experts is {experts}, which {backend.ranks} ranks cannot share equally; use a multiple of "
            f"{backend.ranks}, with redundant experts if need be"
        )
    return local_experts(experts, backend.ranks, backend.rank)


def check_host_wait(backend: Backend) -> None:
    if backend.capturing():
        raise ValueError(
            "this dispatch waits on the host, which a CUDA graph cannot capture; pass a handle, or "
            "num_worst_tokens, do_cpu_sync=False or non_blocking=True, whichever this buffer has"
        )


def dispatch(
    backend: Backend,
    x: torch.Tensor,
    routing: torch.Tensor,
    experts: int,
    layout: str,
    capacity: int | None = None,
    **options: Any,
) -> tuple[Dispatched, MaybeTensor]:
    """Like `repeat`, for a new route. Without a `capacity`, the counts are in host memory."""
    route = new_route(routing, experts, len(experts_here(backend, experts)), layout, capacity, backend)
    return repeat(route, x, routing=routing, **options)


def repeat(
    route: Route,
    x: torch.Tensor,
    scales: MaybeTensor = None,
    extra: MaybeTensor = None,
    **options: Any,
) -> tuple[Dispatched, MaybeTensor]:
    """Also returns the rows of `extra`, a small matrix. `options` are fields of `DispatchCall`."""
    # It takes the place of the scales if there are none, and otherwise a dispatch of its own.
    backend: Backend = route.backend
    call = DispatchCall(route, x, scales=extra if scales is None else scales, **options)
    if parts := _first_window.dispatch_parts(route, x, call.scales):
        call = call._replace(x=x[:, parts[0]], agreed=f"the whole width of x={x.shape[1]};{call.agreed}")
    if route.shape.rows is None:
        check_host_wait(backend)
        got = backend.dispatch_with_host_counts(call)
    else:
        got = backend.dispatch(call)
    if parts:
        rest = [DispatchCall(got.route, x[:, part], num_sms=call.num_sms) for part in parts[1:]]
        got.x = torch.cat([got.x, *(backend.dispatch(each).x for each in rest)], 1)
    if extra is not None and scales is None:
        got.scales, extra = None, got.scales
    elif extra is not None:
        extra = backend.dispatch(DispatchCall(got.route, extra, num_sms=call.num_sms)).x
    return got, extra


def combine(
    route: Route,
    y: torch.Tensor,
    scalars: MaybeTensor = None,
    biases: Sequence[torch.Tensor] = (),
    **options: Any,
) -> Combined:
    """`options` are fields of `CombineCall`."""
    if parts := _first_window.combine_parts(route, y):
        results = [
            combine(route, y[:, part], beside, [each[:, part].contiguous() for each in biases], **options)
            for part, beside in itertools.zip_longest(parts, [scalars])
        ]
        return torch.cat([out for out, _ in results], 1), results[0][1]
    options.update(zip(("bias", "second_bias"), biases, strict=False))
    backend: Backend = route.backend
    return backend.combine(CombineCall(route, y, scalars=scalars, **options))


def combine_scalars(route: Route, scalars: torch.Tensor, num_sms: int) -> MaybeTensor:
    return combine(route, placeholder_rows(scalars, 1), scalars, num_sms=num_sms)[1]


def rows_of(got: Dispatched) -> Rows:
    return got.x if got.scales is None else (got.x, got.scales)


def tensors_of(got: Dispatched) -> list[Any]:
    return [got.x, got.scales, got.weights, got.topk_idx, got.counts, got.overflow, *memory_of(got.route)]


def counts_on_device(got: Dispatched) -> torch.Tensor:
    if got.counts.device == got.x.device:
        return got.counts
    return got.counts.pin_memory().to(got.x.device, non_blocking=True)
