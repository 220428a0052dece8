"""Experts between a dispatch and a combine."""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any, Final

import torch

from .. import _checks
from .._exchange import Exchange
from . import _data_parallel, _export, _gradient_hooks, _integrations, _layers, _slots
from ._linear import Linear
from ._recomputation import count
from ._sharding import Sharding

# The layers of an exchange share a `Sharding`, so that one collective serves all of them.
_SHARDINGS: Final[weakref.WeakKeyDictionary[Exchange, Sharding]] = weakref.WeakKeyDictionary()


class Experts(torch.nn.Module):
    """This rank's share of the SwiGLU experts of a layer. Its forward and backward passes are collective.

    Args:
        exchange: Gives the sizes and the device. Any number of layers can share one.
        intermediate: The inner width of an expert.
        dtype: Of the parameters: BF16, FP16 or FP32. By default, torch's.
    """

    expert_rows: torch.Tensor
    """On the device: how often each of this rank's experts was chosen so far. Recomputation adds none."""
    dropped: torch.Tensor
    """On the device: how many rows this rank's experts have dropped so far, under `fixed_capacity`."""
    _weight_names: Collection[str] = ("gate_up_proj", "down_proj")

    def __init__(self, exchange: Exchange, intermediate: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if not isinstance(exchange, Exchange):
            raise ValueError(f"exchange is a {type(exchange).__name__}; pass a ferry_ep.Exchange")
        intermediate = _checks.at_least("intermediate", intermediate, 1)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in _checks.SUMMABLE:
            raise ValueError(f"dtype is {dtype!r}; use torch.bfloat16, torch.float16 or torch.float32")
        self._attach(exchange)
        self.gate_up_proj, self.down_proj = (
            torch.nn.Parameter(
                torch.empty(len(exchange.local_experts), *shape, dtype=dtype, device=exchange._device)
            )
            for shape in ((2 * intermediate, exchange._hidden), (exchange._hidden, intermediate))
        )
        self._init_parameters()

    def _attach(self, exchange: Exchange) -> None:
        # This is set first, so that an attempt to pickle the layer raises the error of `Sharding`.
        self._sharding = _SHARDINGS.setdefault(exchange, Sharding(exchange))
        self.exchange = exchange
        self._capacity: int | None = None
        self._drop = False
        self._averaging: _gradient_hooks.Averaging | None = None
        self._seen_by_wrapper = self._under_fully_shard = False
        self._is_fsdp_managed_module = False  # FSDP sets it on the modules whose parameters it takes.
        # These are not buffers, as captured graphs hold their addresses and the ranks' values differ.
        with torch.inference_mode(False):
            self.expert_rows, self.dropped = (
                torch.zeros(size, dtype=torch.int64, device=exchange._device)
                for size in (len(exchange.local_experts), 1)
            )
        _layers.LIVE_LAYERS.add(self)
        _integrations.install()
        _export.extend_savers()
        self._register_state_dict_hook(_save_shards)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Registers a copy of the layer, and gives it the gradient hooks."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _layers.LIVE_LAYERS.add(self)
        _gradient_hooks.prepare(self, self._sharding, self._averaging)

    @torch.no_grad()
    def _init_parameters(self) -> None:
        """A seed for each expert makes the model, and torch's generator, independent of the rank count."""
        seeds = torch.randint(1 << 62, (self.exchange._num_experts,), device="cpu").tolist()
        for local, expert in enumerate(self.exchange.local_experts):
            generator = torch.Generator(self.exchange._device).manual_seed(seeds[expert])
            for matrix in (self.gate_up_proj[local], self.down_proj[local]):
                bound = matrix.shape[1] ** -0.5
                matrix.uniform_(-bound, bound, generator=generator)

    def forward(self, x: torch.Tensor, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """The weighted sum of each token's experts. The arguments are shaped as for `Exchange.dispatch`."""
        self._prepare_gradients()
        dtype = self._compute_dtype(x)
        if not isinstance(topk_weights, torch.Tensor):
            raise ValueError(f"topk_weights is {topk_weights!r}; pass a tensor shaped like topk_idx")
        tokens = (x.to(dtype), topk_idx, topk_weights.float())
        direct = self.exchange._all_have_pools
        if self._capacity is None:
            got = self.exchange.dispatch(*tokens, direct_gradient=direct)
        else:
            got = self.exchange.dispatch(
                *tokens, layout="masked", capacity=self._capacity, drop=self._drop, direct_gradient=direct
            )
            count(self.dropped, got.overflow)
        count(self.expert_rows, _slots.expert_rows(got))
        y = _slots.run_experts(self.exchange, got, self, self._weight_names, self._compute, dtype)
        return self.exchange.combine(y, got.route, got.weights).to(x.dtype)

    def _prepare_gradients(self) -> None:
        """Runs at each pass, since loading, copying or moving the layer may have replaced its parameters."""
        if self._is_fsdp_managed_module:
            raise ValueError(
                "FSDP has taken the experts for copies of each other, which mixes them; build the model "
                "again, shard its experts first, and then pass it to torch.distributed.fsdp.fully_shard"
            )
        if self._seen_by_wrapper:
            self._under_fully_shard = _data_parallel.follow_fully_shard(self)
            self._seen_by_wrapper = False
        if torch.compiler.is_compiling():
            return
        _export.extend_savers()  # The application may have imported them since.
        self._check_parametrizations()
        if torch.is_grad_enabled():
            _gradient_hooks.prepare(self, self._sharding, self._averaging)

    def _check_parametrizations(self) -> None:
        for module in self.modules():
            kind = type(module).__name__
            if kind == "_SpectralNorm" or (kind == "_WeightNorm" and module.dim != 0):
                raise ValueError(
                    f"the experts have a {kind[1:]} that spans experts, of which this rank has only some; "
                    "use a parametrization that treats each expert by itself, such as weight_norm with dim=0"
                )

    def _compute(self, holder: Any, rows: torch.Tensor, linear: Linear) -> torch.Tensor:
        gate, up = linear(rows, holder.gate_up_proj.mT, first=True).chunk(2, dim=-1)
        return linear(torch.nn.functional.silu(gate) * up, holder.down_proj.mT, last=True)

    def _compute_dtype(self, x: torch.Tensor) -> torch.dtype:
        """Checks now what would otherwise fail after the dispatch, with the peers waiting."""
        device, weights = self.exchange._device, self.down_proj
        _checks.tensor("x", x, device, (None, self.exchange._hidden), "[tokens, hidden]")
        if weights.device != device:
            raise ValueError(f"the experts are on {weights.device}; move them to the exchange's, {device}")
        if torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
        # The mixed precision of `fully_shard` casts the tokens, and only the parameters that it manages.
        if x.dtype != weights.dtype and not self._under_fully_shard:
            raise ValueError(f"x has dtype {x.dtype}; pass the experts' {weights.dtype}, or use autocast")
        return x.dtype

    def _shards(self, prefix: str = "") -> dict[str, torch.Tensor]:
        """The tensors that are sharded by expert, including those of parametrizations, and pruning masks."""
        buffers = self.named_buffers(prefix[:-1])
        masks = {name: each for name, each in buffers if each.dim() == 3 and self._sharding.is_shard(each)}
        return {**dict(self.named_parameters(prefix[:-1])), **masks}

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        _gradient_hooks.refuse_swapping(self)
        sharding, saved = self._sharding, local_metadata.get("experts")
        for name in [name for name in self._shards(prefix) if name in state_dict]:
            value = state_dict[name]
            if saved and sharding.is_shard(value) and len(value) < sharding.num_experts:
                sharding.require_own(name, range(*saved))
            state_dict[name] = sharding.loaded(name, value)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        _gradient_hooks.refuse_swapping(self)
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"local_experts={self.exchange.local_experts}, num_experts={self.exchange._num_experts}"


def _save_shards(layer: Experts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """A hook, as the layer's own `_save_to_state_dict` runs before its parametrizations are saved."""
    sharding = layer._sharding
    for name, shard in layer._shards(prefix).items():
        if name not in state or state[name] is shard:  # With `keep_vars`, the caller wants the tensor itself.
            continue
        if sharding.size > 1 and shard.shape[:1] != (len(sharding.local),):
            raise ValueError(
                f"{name} has shape {list(shard.shape)}, so the ranks' values cannot be saved as one tensor; "
                "give each parameter within Experts a first dimension of this rank's experts"
            )
        state[name] = sharding.for_saving(shard)
    # A DTensor says whose shard it is. Without a torch.distributed group, only this does.
    metadata["experts"] = (sharding.local.start, sharding.local.stop)


_data_parallel.exempt_from_fully_shard(Experts)


def experts_in(model: torch.nn.Module) -> list[Experts]:
    if not (found := _layers.within(model)):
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
    layers, rows = experts_in(model), _checks.at_least("capacity", capacity, 1)
    _checks.flag("drop", drop)
    before = [(layer._capacity, layer._drop) for layer in layers]
    for layer in layers:
        layer._capacity, layer._drop = rows, drop
    try:
        yield
    finally:
        for layer, previous in zip(layers, before, strict=True):
            layer._capacity, layer._drop = previous
