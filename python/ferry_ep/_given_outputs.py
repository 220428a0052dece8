"""Checks the argument `out`, with which the caller gives a call the memory for its result."""

from typing import Any

import torch

from . import _checks, _outputs
from ._requests import Call, CombineCall, DispatchCall


def _check(name: str, value: Any, device: torch.device, like: torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        raise ValueError(f"{name} has layout {value.layout}; pass a dense tensor")
    meaning = "[rows, columns]" if like.dim() == 2 else "[experts, rows, columns]"
    out = _checks.tensor(name, value, device, tuple(like.shape), meaning, like.dtype)
    strides = zip(out.shape, out.stride(), like.stride(), strict=True)
    if out.numel() > 0 and any(size > 1 and has != want for size, has, want in strides):
        raise ValueError(f"{name} has strides {list(out.stride())}; pass the result's, {list(like.stride())}")
    if not torch.compiler.is_compiling() and out.is_neg():
        raise ValueError(f"{name} is a view that torch negates lazily; pass a plain tensor")
    return out


def _refuse_gradients(call: Call) -> None:
    needs = any(isinstance(each, torch.Tensor) and each.requires_grad for each in call)
    if needs and torch.is_grad_enabled():
        raise ValueError(
            "out was passed, but an argument needs a gradient, which out cannot carry; leave it out, or run "
            "under torch.no_grad()"
        )


def for_dispatch(call: DispatchCall, out: Any) -> DispatchCall:
    rows, device = call.route.shape.rows, call.x.device
    if rows is None:
        raise ValueError("out was passed, but the number of rows is not known yet; pass capacity or route")
    scaled = call.scales is not None or call.quantize is not None
    parts = tuple(out) if isinstance(out, tuple | list) else (out,)
    if len(parts) != 1 + scaled:
        remedy = "the result has scales; pass (data, scales)" if scaled else "the result has 1; pass a tensor"
        raise ValueError(f"out has {len(parts)} part{'s' * (len(parts) != 1)}, but {remedy}")
    shape, dtype = _outputs.x_form(call, rows)
    data = _check("out", parts[0], device, torch.empty(shape, dtype=dtype, device="meta"))
    scales = None
    if scaled:
        if call.scale_layout in ("column", "packed") and rows % 4 != 0:
            raise ValueError(
                f"out was passed, but {rows} rows leave gaps in scale_layout {call.scale_layout!r}; use a "
                "capacity that is a multiple of 4"
            )
        like = _outputs.empty_scales(call._replace(x=call.x.to("meta")), rows)
        scales = _check("out[1]", parts[1], device, like)
    call = call._replace(out=data, out_scales=scales)
    _refuse_gradients(call)
    return call


def for_combine(call: CombineCall, out: Any) -> CombineCall:
    like = torch.empty(call.route.shape.tokens, call.y.shape[-1], dtype=call.y.dtype, device="meta")
    call = call._replace(out=_check("out", out, call.y.device, like))
    _refuse_gradients(call)
    return call


def note_written(call: Call) -> None:
    """Lets autograd notice if `out` held values that it has saved."""
    for tensor in (call.out, call.out_scales if isinstance(call, DispatchCall) else None):
        if tensor is not None and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def without(call: Call) -> Call:
    fields: dict[str, Any] = {"out_scales": None} if isinstance(call, DispatchCall) else {}
    return call._replace(out=None, **fields)


def copy_into(call: Call, result: Any) -> Any:
    """For a traced call, whose ops return new tensors."""
    assert call.out is not None
    if isinstance(call, CombineCall):
        return call.out.copy_(result)
    result.x = call.out.copy_(result.x)
    if call.out_scales is not None:
        result.scales = call.out_scales.copy_(result.scales)
    return result
