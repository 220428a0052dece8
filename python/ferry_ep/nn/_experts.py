"""Experts between a dispatch and a combine."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import _checks
from .._exchange import Exchange
from ._linear import Linear


def _positive(name: str, value: Any) -> int:
    number = _checks.integer(name, value)
    if number < 1:
        raise ValueError(f"{name} is {number}; use 1 or more")
    return number


class Experts(torch.nn.Module):
    """This rank's share of the SwiGLU experts of a layer. Its forward and backward passes are collective.

    Args:
        exchange: Gives the sizes and the device. Any number of layers can share one.
        intermediate: The inner width of an expert.
        dtype: Of the parameters: BF16, FP16 or FP32. By default, torch's.
    """

    dropped: torch.Tensor
    """On the device: how many rows this rank's experts have dropped so far, under `fixed_capacity`."""

    def __init__(self, exchange: Exchange, intermediate: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if not isinstance(exchange, Exchange):
            raise ValueError(f"exchange is a {type(exchange).__name__}; pass a ferry_ep.Exchange")
        intermediate = _positive("intermediate", intermediate)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in _checks.SUMMABLE:
            raise ValueError(f"dtype is {dtype!r}; use torch.bfloat16, torch.float16 or torch.float32")
        self._join(exchange)
        self.gate_up_proj, self.down_proj = (
            torch.nn.Parameter(
                torch.empty(len(exchange.local_experts), *shape, dtype=dtype, device=exchange._device)
            )
            for shape in ((2 * intermediate, exchange._hidden), (exchange._hidden, intermediate))
        )
        self._draw()

    def _join(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self._capacity: int | None = None
        self._drop = False
        # Not a buffer, as captured graphs hold its address and the ranks' values differ.
        with torch.inference_mode(False):
            self.dropped = torch.zeros(1, dtype=torch.int64, device=exchange._device)

    @torch.no_grad()
    def _draw(self) -> None:
        """A seed for each expert makes the model, and torch's generator, independent of the rank count."""
        seeds = torch.randint(1 << 62, (self.exchange._num_experts,), device="cpu").tolist()
        for local, expert in enumerate(self.exchange.local_experts):
            generator = torch.Generator(self.exchange._device).manual_seed(seeds[expert])
            for matrix in (self.gate_up_proj[local], self.down_proj[local]):
                bound = matrix.shape[1] ** -0.5
                matrix.uniform_(-bound, bound, generator=generator)

    def forward(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """The weighted sum of each token's experts. The arguments are shaped as for `Exchange.dispatch`."""
        dtype = self._compute_dtype(x)
        if not isinstance(topk_weights, torch.Tensor):
            raise ValueError(f"topk_weights is {topk_weights!r}; pass a tensor shaped like topk_idx")
        tokens = (x.to(dtype), topk_idx, topk_weights.float())
        if self._capacity is None:
            got = self.exchange.dispatch(*tokens)
        else:
            got = self.exchange.dispatch(*tokens, layout="masked", capacity=self._capacity, drop=self._drop)
            self.dropped.add_(got.overflow)
        y = self._compute(got.x, Linear(got.counts, dtype))
        return self.exchange.combine(y, got.route, got.weights).to(x.dtype)

    def _compute(self, rows: torch.Tensor, linear: Linear) -> torch.Tensor:
        gate, up = linear(rows, self.gate_up_proj.mT).chunk(2, dim=-1)
        return linear(torch.nn.functional.silu(gate) * up, self.down_proj.mT)

    def _compute_dtype(self, x: torch.Tensor) -> torch.dtype:
        """Checks now what would otherwise fail after the dispatch, with the peers waiting."""
        device, weights = self.exchange._device, self.down_proj
        _checks.tensor("x", x, device, (None, self.exchange._hidden), "[tokens, hidden]")
        if weights.device != device:
            raise ValueError(f"the experts are on {weights.device}; move them to the exchange's, {device}")
        if torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
        if x.dtype != weights.dtype:
            raise ValueError(f"x has dtype {x.dtype}; pass the experts' {weights.dtype}, or use autocast")
        return x.dtype

    def extra_repr(self) -> str:
        return f"local_experts={self.exchange.local_experts}, num_experts={self.exchange._num_experts}"


def experts_in(model: torch.nn.Module) -> list[Experts]:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    found = [module for module in model.modules() if isinstance(module, Experts)]
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__} without ferry_ep.nn.Experts; call shard_experts on it first"
        )
    return found


@contextlib.contextmanager
def fixed_capacity(model: torch.nn.Module, capacity: int, drop: bool = False) -> Iterator[None]:
    """Within it, each expert takes `capacity` rows and never waits on the host, as a CUDA graph requires.

    Further rows are an error, or with `drop` are left out. There are none if `capacity` is the number of
    tokens of all ranks together.
    """
    layers, rows = experts_in(model), _positive("capacity", capacity)
    _checks.flag("drop", drop)
    before = [(layer._capacity, layer._drop) for layer in layers]
    for layer in layers:
        layer._capacity, layer._drop = rows, drop
    try:
        yield
    finally:
        for layer, previous in zip(layers, before, strict=True):
            layer._capacity, layer._drop = previous
