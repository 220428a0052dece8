"""Turns the arguments of the public calls into checked calls, before anything is sent.

What the library can see for itself, such as options that exclude each other, is left to its own checks.
"""

from dataclasses import dataclass
from typing import Any

import torch

from . import _checks, _given_outputs
from ._outputs import FORMATS, SCALE_LAYOUTS
from ._requests import LAYOUTS, ROUTING_KINDS, CombineCall, DispatchCall
from ._results import Route, new_route

Options = tuple[Any, ...]  # A call's arguments that are neither tensors nor routes.


def _check_route(route: Any) -> Route:
    if not isinstance(route, Route):
        raise ValueError(f"route is a {type(route).__name__}; pass the .route of what dispatch returned")
    return route


def _is_matrix(rows: torch.Tensor) -> bool:
    """Whether the library can read it in place: evenly spaced rows of adjacent elements."""
    if rows.stride(-1) != 1:
        return False
    if rows.dim() == 2 or rows.shape[0] == 1 or rows.shape[1] == 1:
        return True
    return rows.stride(0) == rows.shape[1] * rows.stride(1)


def as_matrix(rows: torch.Tensor) -> torch.Tensor:
    return rows.resolve_neg() if _is_matrix(rows) else rows.contiguous()


def _refuse_lost_gradients(
    data: torch.Tensor, scales: torch.Tensor | None, quantize: str | None, global_scale: torch.Tensor | None
) -> None:
    """Quantised rows and scales carry no gradient, and a residual path would hide that."""
    if data.requires_grad and (quantize is not None or data.dtype not in _checks.SUMMABLE):
        name, cause = "x", f"quantize is {quantize!r}" if quantize else f"it has dtype {data.dtype}"
    elif scales is not None and scales.requires_grad:
        name, cause = "scales", "scales travel as plain bytes"
    elif global_scale is not None and global_scale.requires_grad:
        name, cause = "global_scale", f"quantize is {quantize!r}"
    else:
        return
    raise ValueError(
        f"{name} needs a gradient, but {cause}, so none would come back through dispatch; pass "
        f"{name}.detach(), run under torch.no_grad(), or dispatch rows that are not quantised"
    )


@dataclass(frozen=True)
class Arguments:
    device: torch.device
    num_experts: int
    local_experts: int
    hidden: int | None  # These two are None if the exchange takes any.
    topk: int | None

    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        route: Any,
        global_scale: Any,
        options: Options,
        out: Any = None,
        direct_gradient: Any = False,
    ) -> DispatchCall:
        layout, align, capacity, drop, quantize, scale_layout, num_sms = options
        data, scales = self._rows(x)
        if quantize is not None:
            _checks.choice("quantize", quantize, FORMATS)
        if global_scale is not None:
            ones = (1,) * global_scale.dim() if isinstance(global_scale, torch.Tensor) else ()
            _checks.weights("global_scale", global_scale, self.device, ones, "a single value")
        if torch.is_grad_enabled():
            _refuse_lost_gradients(data, scales, quantize, global_scale)
        if _checks.flag("drop", drop) and capacity is None:
            cause = "capacity is None" if route is None else "route fixes that already"
            raise ValueError(f"drop is True, but {cause}; pass it with a capacity, or leave it out")
        if route is None:
            routing = self._routing(data.shape[0], topk_idx)
            layout = "expert" if layout is None else _checks.choice("layout", layout, LAYOUTS)
            align = _checks.integer("align", align)
            if capacity is not None:
                capacity = _checks.integer("capacity", capacity)
            route = new_route(routing, self.num_experts, self.local_experts, layout, capacity)
        elif topk_idx is not None or capacity is not None or align != 1:
            name = "topk_idx" if topk_idx is not None else "capacity" if capacity is not None else "align"
            raise ValueError(f"{name} was passed with route, which fixes it already; pass one or the other")
        elif layout not in (None, made := _check_route(route).shape.layout):
            raise ValueError(f"layout is {layout!r}, but the route was made for {made!r}; leave it out")
        else:
            routing, align = None, 1
        if topk_weights is not None:
            shape = route.shape.tokens, route.shape.num_topk
            topk_weights = _checks.weights(
                "topk_weights", topk_weights, self.device, shape, "the routing's shape"
            )
        call = DispatchCall(
            route,
            data,
            topk_weights,
            routing,
            scales,
            global_scale,
            align=align,
            quantize=quantize,
            scale_layout=_checks.choice("scale_layout", scale_layout, SCALE_LAYOUTS),
            # Junk in unused rows would reach the gradients of the experts' parameters, as junk times zero.
            zero_unused=torch.is_grad_enabled(),
            num_sms=_checks.num_sms(num_sms),
            drop=drop,
            counted=routing is None,
            agreed="direct_gradient=True" if _checks.flag("direct_gradient", direct_gradient) else "",
            direct_gradient=direct_gradient,
        )
        return call if out is None else _given_outputs.for_dispatch(call, out)

    def combine(
        self, y: Any, route: Any, weights: Any, ready: Any, options: Options, out: Any = None
    ) -> CombineCall:
        ready_value, rank_partials, round_once, num_sms, ready_rows, quantize = options
        rows: tuple[int, ...]
        shape = _check_route(route).shape
        if shape.layout == "masked":
            rows, meaning = (self.local_experts, shape.rows), "[local experts, capacity, hidden]"
        else:
            rows, meaning = (shape.rows,), "[the dispatch's rows, hidden]"
        _checks.tensor("y", y, self.device, (*rows, self.hidden), meaning, *_checks.SUMMABLE)
        if _checks.flag("round_once", round_once):
            if shape.is_map:
                raise ValueError(
                    "round_once is True, but the route was made from a bool map; dispatch with expert ids, "
                    "or leave round_once out"
                )
            rows, meaning = (shape.tokens, shape.num_topk), "for round_once the router's [tokens, topk]"
        else:
            meaning = "one factor per row of y"
        if quantize is not None:
            if not isinstance(quantize, str) or quantize != "fp8":
                raise ValueError(f'quantize is {quantize!r}; a combine takes only "fp8" or None')
            if round_once:
                raise ValueError('quantize is "fp8", but round_once is True; leave one of them out')
        if weights is not None:
            if round_once and shape.layout == "rank":
                raise ValueError(
                    'weights was passed with round_once, but a row of the "rank" layout has no one weight; '
                    'use "expert" or "masked"'
                )
            weights = _checks.weights("weights", weights, self.device, rows, meaning)
        ready_rows = _checks.integer("ready_rows", ready_rows, bits=31)
        if ready_rows < 0 or (ready_rows > 0 and (ready is None or shape.layout != "masked")):
            raise ValueError(
                f"ready_rows is {ready_rows}; use 0, or a number of rows with ready and the masked layout"
            )
        if ready is not None:
            self._check_ready(ready, ready_rows, y)
        call = CombineCall(
            route,
            as_matrix(y),
            weights,
            ready=ready,
            ready_value=_checks.integer("ready_value", ready_value, bits=32),
            ready_rows=ready_rows,
            rank_partials=_checks.flag("rank_partials", rank_partials),
            num_sms=_checks.num_sms(num_sms),
            summation="once" if round_once else "by_rank",
            quantize=quantize,
        )
        return call if out is None else _given_outputs.for_combine(call, out)

    def _rows(self, x: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        scales = None
        if isinstance(x, (tuple, list)):
            if len(x) != 2:
                raise ValueError(f"x has {len(x)} parts; pass a tensor, or (data, scales)")
            x, scales = x
        one_byte = isinstance(x, torch.Tensor) and x.element_size() == 1
        # A byte may hold two 4-bit values.
        packed = (
            one_byte and x.dim() == 2 and self.hidden is not None and x.shape[1] == (self.hidden + 1) // 2
        )
        data = _checks.tensor(
            "x", x, self.device, (None, None if packed else self.hidden), "[tokens, hidden]"
        )
        if not one_byte and data.dtype not in _checks.SUMMABLE:
            raise ValueError(f"x has dtype {data.dtype}; use bfloat16, float16, float32 or a 1-byte type")
        if scales is not None:
            scales = as_matrix(
                _checks.tensor("scales", scales, self.device, (data.shape[0], None), "[tokens, scales]")
            )
        return as_matrix(data), scales

    def _routing(self, tokens: int, topk_idx: Any) -> torch.Tensor:
        if topk_idx is None:
            raise ValueError("topk_idx is None; pass the routing, or the route of an earlier dispatch")
        columns: int | None
        if isinstance(topk_idx, torch.Tensor) and topk_idx.dtype is torch.bool:
            columns, meaning = self.num_experts, "[tokens, num_experts]"
        else:
            columns, meaning = self.topk, "[tokens, topk]"
        routing = _checks.tensor("topk_idx", topk_idx, self.device, (tokens, columns), meaning)
        if routing.dtype not in ROUTING_KINDS:
            raise ValueError(f"topk_idx has dtype {routing.dtype}; pass int32 or int64 ids, or a bool map")
        return _checks.dense(routing)

    def _check_ready(self, ready: Any, ready_rows: int, y: torch.Tensor) -> None:
        blocks = (-(-y.shape[1] // ready_rows),) if ready_rows else ()
        meaning = "[local experts, blocks of ready_rows]" if ready_rows else "[local experts]"
        dtypes = torch.int32, torch.uint32
        _checks.tensor("ready", ready, self.device, (self.local_experts, *blocks), meaning, *dtypes)
        # A copy of either would be taken too early.
        if not ready.is_contiguous():
            raise ValueError(f"ready has stride {ready.stride(0)}; pass a contiguous tensor")
        if y.numel() > 0 and not _is_matrix(y):
            raise ValueError(
                f"y has strides {list(y.stride())}; with ready, pass evenly spaced rows of adjacent elements"
            )
