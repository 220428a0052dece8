"""The shapes, strides and types of a dispatch's outputs, for real and for traced calls alike."""

from typing import Final, NamedTuple

import torch

from ._native import ScaleLayout
from ._requests import DispatchCall, PieceMapCall


class Format(NamedTuple):
    dtype: torch.dtype
    values_per_byte: int
    block: int
    scale_dtype: torch.dtype


_E4M3: Final = torch.float8_e4m3fn
_E8M0: Final = getattr(torch, "float8_e8m0fnu", torch.uint8)
FORMATS: Final = {
    "fp8": Format(_E4M3, 1, 128, torch.float32),
    "fp8_pow2": Format(_E4M3, 1, 128, torch.float32),
    "mxfp8": Format(_E4M3, 1, 32, _E8M0),
    "nvfp4": Format(torch.uint8, 2, 16, _E4M3),
    "nvfp4_pow2": Format(torch.uint8, 2, 16, _E8M0),
}
SCALE_LAYOUTS: Final = {each.name.lower(): each for each in ScaleLayout}


def _ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor


def _rows_shape(call: DispatchCall, rows: int) -> tuple[int, ...]:
    shape = call.route.shape
    return (shape.local_experts, shape.rows) if shape.layout == "masked" else (rows,)


def _by_rank_shape(call: DispatchCall, rows: int) -> tuple[int, ...]:
    """Of the ids and the weights in the rank layout."""
    shape = call.route.shape
    return rows, shape.local_experts if shape.is_map else shape.num_topk


def x_form(call: DispatchCall, rows: int) -> tuple[tuple[int, ...], torch.dtype]:
    columns, dtype = call.x.shape[1], call.x.dtype
    if call.quantize is not None:
        form = FORMATS[call.quantize]
        columns, dtype = _ceil_div(columns, form.values_per_byte), form.dtype
    return (*_rows_shape(call, rows), columns), dtype


def empty_weights(call: DispatchCall, rows: int) -> torch.Tensor:
    shape = _by_rank_shape(call, rows) if call.route.shape.layout == "rank" else _rows_shape(call, rows)
    return call.x.new_empty(shape, dtype=torch.float32)


def empty_topk_idx(call: DispatchCall, rows: int) -> torch.Tensor:
    dtype = torch.int64 if call.route.shape.wide_ids else torch.int32
    return call.x.new_empty(_by_rank_shape(call, rows), dtype=dtype)


def empty_plan(call: DispatchCall, ranks: int, own_experts: int) -> tuple[torch.Tensor, ...]:
    """What balancing this call gives. The local experts of its route are the slots of a rank."""
    assert call.routing is not None
    shape = call.route.shape
    return (
        call.routing.new_empty(
            (shape.tokens, ranks * shape.local_experts if shape.is_map else shape.num_topk)
        ),
        call.routing.new_empty((ranks, shape.local_experts), dtype=torch.int32),
        call.routing.new_empty(own_experts, dtype=torch.int32),
    )


def empty_piece_map(call: PieceMapCall) -> tuple[torch.Tensor, torch.Tensor]:
    table = call.slot_experts
    shape = call.experts * call.pieces, len(table) * (table.shape[1] - call.first_slot)
    return table.new_empty(shape, dtype=torch.bool), table.new_empty(1)


def empty_scales(call: DispatchCall, rows: int) -> torch.Tensor:
    if call.quantize is None:
        assert call.scales is not None
        count, dtype = call.scales.shape[1], call.scales.dtype
    else:
        form = FORMATS[call.quantize]
        count, dtype = _ceil_div(call.x.shape[1], form.block), form.scale_dtype
    *matrices, rows = _rows_shape(call, rows)
    if call.scale_layout == "row":
        return call.x.new_empty((*matrices, rows, count), dtype=dtype)

    if call.scale_layout == "packed":
        dtype = torch.uint8
    words = _ceil_div(count * dtype.itemsize, 4)
    if call.scale_layout == "tiled":
        shape = (*matrices, _ceil_div(rows, 128), words, 32, 4, 4)
        return call.x.new_empty(shape, dtype=dtype if dtype.itemsize == 1 else torch.uint8)
    dtype = dtype if dtype is torch.float32 else torch.int32
    if isinstance(rows, int) and rows > 0 and rows % 4 == 0:  # There is no padding to allocate.
        strides = (rows * words,) * len(matrices)
        return call.x.new_empty_strided((*matrices, rows, words), (*strides, 1, rows), dtype=dtype)
    stored = call.x.new_empty((*matrices, words, _ceil_div(rows, 4) * 4), dtype=dtype)
    *between_matrices, between_words, _ = stored.stride()
    return stored.as_strided((*matrices, rows, words), (*between_matrices, 1, between_words))
