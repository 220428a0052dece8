"""Ferry as a back end of the expert parallelism in `transformers`.

Importing this module registers "ferry" for `DistributedConfig(ep_implementation=...)`.
"""

import inspect
import weakref
from typing import Any, ClassVar, Final

import torch
from torch._compile import _disable_dynamo
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._python_dispatch import _disable_current_modes

from . import _checks
from ._exchange import Exchange
from ._results import Dispatched
from .nn import _layers
from .nn._linear import Stacked, is_stacked
from .nn._slots import run_experts

try:
    from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface
except ImportError as error:
    raise ImportError(
        "ferry_ep.transformers needs a transformers that has DistributedConfig(ep_implementation=...); "
        "install transformers>=5.27 and torch>=2.8, or use ferry_ep.nn.shard_experts"
    ) from error

__all__ = ["exchanges", "register"]

# The values of `experts_implementation` that are plain torch. Any other names kernels, which are kept.
_PLAIN_IMPLEMENTATIONS: Final = (None, "auto", "eager", "batched_mm", "grouped_mm")


class _Exchanges:
    """One model's exchanges. Its layers share one for each size, which is released with the last layer."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self.by_size: dict[tuple[int, int, int], Exchange] = {}


# By the `id` of the mesh, as each model has its own. Equal meshes must not share: whether an earlier model
# has been collected can differ between ranks, and only some would then construct an exchange.
_BY_MESH: Final[weakref.WeakValueDictionary[int, _Exchanges]] = weakref.WeakValueDictionary()


class _Ferry(EPImplementation):
    """`transformers` makes one for each layer, and calls it with the layer's parameters as local tensors."""

    options: ClassVar[dict[str, Any]]
    num_local_experts: Any

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._experts = experts
        self._stacked = Stacked(experts) if is_stacked(experts) else None
        self._exchanges = _BY_MESH.setdefault(id(ep_mesh), _Exchanges(ep_mesh))
        experts._ferry_exchanges = self._exchanges.by_size.values

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x, ids, weights = map(self._own_tokens, (hidden_states, top_k_index, top_k_weights))
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        size = (self.num_local_experts * self.ep_mesh.size(), x.shape[1], ids.shape[1])
        if self.options.get("spare_experts"):
            self._require_replicable()
        exchange = self._exchanges.by_size.get(size) or self._connect(size, x.device)
        got = exchange.dispatch(x, ids, weights.float(), direct_gradient=exchange._all_have_pools)
        out = exchange.combine(self._compute(exchange, got), got.route, got.weights)
        if self.tp_mesh.size() == 1:
            return out
        shape = hidden_states.shape
        return DTensor.from_local(
            out, self.tp_mesh, [Shard(0)], shape=shape, stride=(shape[1], 1)
        ).full_tensor()

    def _own_tokens(self, tensor: torch.Tensor) -> torch.Tensor:
        """Tensor-parallel ranks hold the same batch, so each sends a part of it."""
        if self.tp_mesh.size() == 1:
            return tensor
        return (
            DTensor.from_local(tensor, self.tp_mesh, [Replicate()]).redistribute(None, [Shard(0)]).to_local()
        )

    @_disable_dynamo
    def _connect(self, size: tuple[int, int, int], device: torch.device) -> Exchange:
        """Makes the exchange at the first pass, since not every architecture's config gives the top-k."""
        # Selective checkpointing must not record these operations, which recomputation does not repeat.
        with _disable_current_modes():
            exchange = Exchange(self.ep_mesh, *size, device=device, **self.options)
        self._exchanges.by_size[size] = exchange
        return exchange

    def _require_replicable(self) -> None:
        """A replica has only the weights, and the model's own code would use those of the local experts."""
        if self._stacked is None or not self._is_plain(self._stacked):
            cause = "are quantised, or run their own forward or kernels"
        elif getattr(self._experts, "has_post_expert_norm", False):
            cause = "have a norm after each"
        else:
            return
        raise ValueError(
            f"spare_experts is {self.options['spare_experts']}, but the experts of "
            f"{type(self._experts).__name__} {cause}; register Ferry without it"
        )

    def _compute(self, exchange: Exchange, got: Dispatched) -> torch.Tensor:
        experts, rows, counts = self._experts, got.x, got.counts
        if self._stacked is None or not self._is_plain(self._stacked):
            return self._compute_with_own_forward(rows, counts)
        autocast = torch.is_autocast_enabled(rows.device.type)
        dtype = rows.dtype if autocast else experts.down_proj.dtype
        has_norm, names = getattr(experts, "has_post_expert_norm", False), self._stacked.parameter_names
        direct = dtype == rows.dtype and not has_norm
        y = run_experts(exchange, got, experts, names, self._stacked, dtype, direct)
        if has_norm:
            y = experts._apply_post_expert_norm(y, _expert_of_each(rows, counts))
        return y.to(rows.dtype)

    def _is_plain(self, stacked: Stacked) -> bool:
        """Whether the experts are unquantised matrices. Loading may change that after `__init__`."""
        experts = self._experts
        parameters = (getattr(experts, name, None) for name in stacked.parameter_names)
        return experts.config._experts_implementation in _PLAIN_IMPLEMENTATIONS and all(
            type(each) in (torch.Tensor, torch.nn.Parameter) and each.dtype in _checks.SUMMABLE  # type: ignore[union-attr]
            for each in parameters
        )

    def _compute_with_own_forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        count, ids = len(rows), _expert_of_each(rows, counts)
        if count == 0:  # That forward needs a row, and the backward pass needs this rank.
            rows, ids = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), ids.new_zeros(1)
        y: torch.Tensor = self.experts_forward(rows, ids[:, None], rows.new_ones(len(rows), 1))
        return y[:count].to(rows.dtype)


def _expert_of_each(rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return torch.repeat_interleave(counts.long(), output_size=len(rows))


def register(name: str = "ferry", max_tokens: int = 4096, **options: Any) -> None:
    """Registers Ferry as the `ep_implementation` of that name, for the models that are loaded from now on.

    `max_tokens` and the `options` are those of `ferry_ep.Exchange`.
    """
    if not isinstance(name, str):
        raise ValueError(f'name is {name!r}; pass a string, such as "ferry"')
    parameters = inspect.signature(Exchange).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for option in options:
        _checks.choice("an option", option, known)
    options["max_tokens"] = _checks.integer("max_tokens", max_tokens)
    EPImplementationInterface.register(name, type("Ferry", (_Ferry,), {"options": options}))


def exchanges(model: torch.nn.Module) -> list[Exchange]:
    """The exchanges that `model` has made so far. There is one, unless its layers differ in size."""
    layers = [module for module in _layers.modules_of(model) if "_ferry_exchanges" in vars(module)]
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__} that does not use Ferry; load it with "
            'DistributedConfig(ep_implementation="ferry") and an ep_size above 1'
        )
    return list(dict.fromkeys(exchange for layer in layers for exchange in vars(layer)["_ferry_exchanges"]()))


register()
