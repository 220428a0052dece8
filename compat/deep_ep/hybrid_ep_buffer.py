"""Hybrid-EP's buffer. All its calls run on the current stream."""

import dataclasses
import warnings
from types import SimpleNamespace
from typing import Any, Final

import torch

from ferry_ep import Route
from ferry_ep.backend import adapt_group, checks

from . import _arguments, _calls, _sizes
from ._arguments import MaybeTensor, at_least, public_call
from ._captures import current_capture
from ._connection import Connected, connect, node_size_in
from ._handles import ComputedField, Handle, placeholder, route_field
from ._hybrid_arguments import indices_to_map, map_and_probs, token_slots, with_rows
from ._sources import Sources
from ._stores import Subgroup, private_store

__all__ = ["HybridEPBuffer", "HybridEpConfigInstance", "indices_to_map"]

_PLAIN: Final = "HybridEPBuffer.dispatch"
_PERMUTED: Final = "HybridEPBuffer.dispatch_with_permute"


@dataclasses.dataclass
class HybridEpConfigInstance:
    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    num_of_ranks_per_node: int = 0
    num_of_nodes: int = 0
    pad_multiple: int = 1
    topk: int = 0  # The columns of `topk_idx`, or 0 for a map.
    use_fp8: bool = False


def _deprecated(**values: object) -> None:
    for name, value in values.items():
        if value is not None:
            warnings.warn(f"{name} is deprecated", DeprecationWarning, stacklevel=4)


def _filled_rows(local_ids: torch.Tensor) -> torch.Tensor:
    """An unused row has no id but -1."""
    return (local_ids >= 0).any(1).sum(0, keepdim=True, dtype=torch.int32)


def _used_rows(handle: Handle) -> int:
    """Up to the last that holds a token or padding. It waits for the device."""
    if handle.kind == _PLAIN:
        return int(handle[3])
    return int(_sizes.align(handle[7], handle[9].pad_multiple).sum())


def _sized(
    rows: int, x: torch.Tensor, probs: MaybeTensor, scales: MaybeTensor
) -> tuple[torch.Tensor, MaybeTensor, MaybeTensor]:
    probs, scales = (None if each is None else with_rows(each, rows) for each in (probs, scales))
    return with_rows(x, rows), probs, scales


class HybridEPBuffer(Connected):
    @public_call
    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        """Collective. The shape is only a first guess, and ranks may differ in their numbers of tokens."""
        peers = adapt_group(group)
        hidden = at_least("hidden_dim", hidden_dim, 1)
        local = at_least("num_local_experts", num_local_experts, 1)
        tokens = at_least("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0)
        dispatch_sms = at_least("num_sms_dispatch_api", num_sms_dispatch_api or 0, 0)
        combine_sms = at_least("num_sms_combine_api", num_sms_combine_api or 0, 0)
        size = _sizes.hint(peers.size, hidden, local * peers.size)
        experts = local * peers.size
        widest = experts, hidden + 2 * experts, 1, 1  # A prob beside the row takes the room of two values.
        node_size = node_size_in("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN")
        self.runtime, self._max_sms = connect(peers, size, widest=widest, ranks_per_node=node_size)
        backend = self._backend
        self._capturing_peers = None
        if peers.process_group() is not None:
            self._capturing_peers = Subgroup(private_store(peers), list(range(peers.size)), peers.rank)
        self.node_rank = backend.nodes[backend.rank]
        self._node_ranks = [rank for rank, node in enumerate(backend.nodes) if node == self.node_rank]
        self._dispatch_sms, self._combine_sms = self._sms(dispatch_sms), self._sms(combine_sms)
        self.group, self.rank, self.group_size, self.use_fp8 = group, backend.rank, backend.ranks, use_fp8
        self.local_rank, self.num_of_nodes = self._node_ranks.index(backend.rank), max(backend.nodes) + 1
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = len(self._node_ranks)
        config = HybridEpConfigInstance(hidden, 512, local, len(self._node_ranks), self.num_of_nodes)
        self.configurer = SimpleNamespace(buffer_config=config)
        self.update_template_config(num_of_tokens_per_rank=tokens)

    def empty_jit_cache(self) -> None:
        """Does nothing: no call depends on a kernel that is compiled at run time."""

    def update_template_config(
        self,
        hidden_dim: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        num_local_experts: int | None = None,
        pad_multiple: int | None = None,
        use_fp8: bool | None = None,
        fuse_permute_dispatch: bool = False,
        **fields: Any,
    ) -> HybridEpConfigInstance:
        """Raises `configurer.buffer_config` to this shape, and returns the shape's own."""
        largest: HybridEpConfigInstance = self.configurer.buffer_config
        hidden, local = hidden_dim or largest.hidden_dim, num_local_experts or largest.num_of_experts_per_rank
        tokens = max(largest.max_num_of_tokens_per_rank, _sizes.align(num_of_tokens_per_rank or 0, 64))
        largest.hidden_dim = max(largest.hidden_dim, hidden)
        largest.max_num_of_tokens_per_rank = tokens
        largest.num_of_experts_per_rank = max(largest.num_of_experts_per_rank, local)
        nodes = largest.num_of_ranks_per_node, largest.num_of_nodes
        config = HybridEpConfigInstance(hidden, tokens, local, *nodes, pad_multiple or 1)
        config.use_fp8 = self.use_fp8 if use_fp8 is None else use_fp8
        vars(config).update(fields)
        return config

    @public_call
    def dispatch(
        self,
        hidden: torch.Tensor,
        scaling_factor: MaybeTensor = None,
        topk_idx: MaybeTensor = None,
        topk_weights: MaybeTensor = None,
        num_of_experts: int | None = None,
        probs: MaybeTensor = None,
        routing_map: MaybeTensor = None,
        num_dispatched_tokens_tensor: MaybeTensor = None,
        num_dispatched_tokens: int | None = None,
        handle: tuple[Any, ...] | None = None,
        num_of_tokens_per_rank: int | None = None,
    ) -> tuple[torch.Tensor, MaybeTensor, MaybeTensor, tuple[Any, ...]]:
        """Returns a row for each token that comes here, its probs for this node, its scales, and a handle.

        `num_dispatched_tokens` fixes the number of rows, so that the host need not wait. As in Hybrid-EP,
        `num_dispatched_tokens_tensor` is not read: the handle has its own.
        """
        backend, sms, name = self._backend, self._dispatch_sms, "num_dispatched_tokens"
        known = None if handle is None else Handle.check(handle, _PLAIN, backend)
        route = None if known is None else known.route
        x, scales = self._rows(hidden, scaling_factor, self.use_fp8, route)
        routing, probs = map_and_probs(x, routing_map, probs, topk_idx, topk_weights, num_of_experts, route)
        if known is not None:
            rows = self._repeated_rows(name, num_dispatched_tokens, known)
            got, probs = _calls.repeat(known.route, x, scales, extra=probs, num_sms=sms)
            return *_sized(rows, got.x, self._node_probs(probs, got.route), got.scales), known

        assert routing is not None
        slots = token_slots(num_of_tokens_per_rank, x.shape[0])
        capacity = None if num_dispatched_tokens is None else at_least(name, num_dispatched_tokens, 0)
        options: dict[str, Any] = {"scales": scales, "extra": probs, "num_sms": sms}
        got, probs = _calls.dispatch(backend, x, routing, routing.shape[1], "rank", capacity, **options)
        ids, capture = got.topk_idx, current_capture(backend)
        assert ids is not None
        count = ComputedField(lambda: _filled_rows(ids), capture)
        chosen = ComputedField(lambda: with_rows(ids >= 0, max(len(ids), backend.ranks * slots)), capture)
        config = self._note_shape(x, routing, slots, None, topk_idx if routing_map is None else None)
        blank, private = placeholder(backend.device), route_field(got.route, capture)
        handle = Handle.make(_PLAIN, got.route, (blank, blank, private, count, chosen, slots, config))
        return got.x, self._node_probs(probs, got.route), got.scales, handle

    @public_call
    def combine(
        self, hidden: torch.Tensor, probs: MaybeTensor = None, handle: tuple[Any, ...] | None = None
    ) -> tuple[torch.Tensor, MaybeTensor]:
        """Returns the plain sums of each token's rows of `hidden` and of `probs`."""
        known, sms = Handle.check(handle, _PLAIN, self._backend), self._combine_sms
        route, y = known.route, self._expert_rows(hidden, known)
        if probs is not None:
            probs = self._all_probs(probs, hidden.shape[0], route)
        out = _calls.combine(route, y, flag=probs is not None, num_sms=sms)[0]
        if self._only_peers_have_probs(hidden, probs, route):
            probs = y.new_zeros((route.shape.rows, route.shape.num_topk), dtype=torch.float32)
        return out, None if probs is None else _calls.combine(route, probs, num_sms=sms)[0]

    @public_call
    def dispatch_with_permute(
        self,
        *,
        hidden: torch.Tensor,
        topk_idx: MaybeTensor = None,
        topk_weights: MaybeTensor = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: MaybeTensor = None,
        probs: MaybeTensor = None,
        scaling_factor: MaybeTensor = None,
        num_permuted_tokens: int | torch.Tensor | None = None,
        pad_multiple: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        handle: tuple[Any, ...] | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[torch.Tensor, MaybeTensor, MaybeTensor, MaybeTensor, tuple[Any, ...]]:
        """Returns a row for each token and local expert, its prob and scales, padded counts, and a handle."""
        _deprecated(num_dispatched_tokens=num_dispatched_tokens, use_host_meta=use_host_meta)
        backend, sms = self._backend, self._dispatch_sms
        known = None if handle is None else Handle.check(handle, _PERMUTED, backend)
        route = None if known is None else known.route
        if use_fp8 is None:
            use_fp8 = self.use_fp8 or (known is not None and known[9].use_fp8)
        x, scales = self._rows(hidden, scaling_factor, use_fp8, route)
        routing, probs = map_and_probs(x, routing_map, probs, topk_idx, topk_weights, num_of_experts, route)
        if known is not None:
            wanted = self._repeated_rows("num_permuted_tokens", num_permuted_tokens, known)
            got, _ = _calls.repeat(known.route, x, scales, weights=probs, num_sms=sms)
            return *_sized(wanted, got.x, got.weights, got.scales), None, known

        assert routing is not None
        experts, slots = routing.shape[1], token_slots(num_of_tokens_per_rank, x.shape[0])
        if num_of_experts_per_rank is not None and num_of_experts_per_rank * backend.ranks != experts:
            raise ValueError(
                f"num_of_experts_per_rank is {num_of_experts_per_rank}, but the routing has {experts} "
                f"experts for {backend.ranks} ranks; make them agree"
            )
        blocking = not non_blocking if use_host_meta is None else use_host_meta
        pad = at_least("pad_multiple", pad_multiple or 1, 1)
        rows = (
            None if num_permuted_tokens is None else at_least("num_permuted_tokens", num_permuted_tokens, 0)
        )
        if not blocking and (rows is None or rows % pad != 0):
            raise ValueError(
                f"num_permuted_tokens is {rows}; with non_blocking, pass a multiple of pad_multiple, {pad}"
            )
        if blocking:
            _calls.check_host_wait(backend)
        options: dict[str, Any] = {"align": pad, "capacity": rows, "sources": True, "num_sms": sms}
        dropped = None
        if not blocking:  # As in Hybrid-EP, rows may be dropped, and the handle's last field reports it.
            dropped = routing.new_zeros((backend.ranks, slots, experts // backend.ranks))
            options.update(drop=True, dropped=dropped)
        got, _ = _calls.dispatch(
            backend, x, routing, experts, "expert", scales=scales, weights=probs, **options
        )

        counts = _calls.counts_on_device(got)
        if blocking:
            listed = [_sizes.align(count, pad) for count in got.counts.tolist()]
            padded = torch.tensor(listed, dtype=torch.int64, device="cpu", pin_memory=backend.on_gpu)
        else:
            padded = _sizes.align(counts.long(), pad)
        overflow = got.overflow if rows is None else got.overflow.ne(0).int()
        sources, local, capture = (
            Sources.of(got.route),
            got.route.shape.local_experts,
            current_capture(backend),
        )
        # Unless the caller says how many tokens a rank may have, only the rows limit those received.
        max_received = max(
            backend.ranks * slots, got.route.shape.rows if num_of_tokens_per_rank is None else 0
        )
        count = ComputedField(sources.total, capture)
        chosen = ComputedField(lambda: sources.chosen_experts(max_received, local, dropped), capture)
        config = self._note_shape(x, routing, slots, pad, topk_idx if routing_map is None else None)
        config.use_fp8 = use_fp8
        blank, private = placeholder(backend.device), route_field(got.route, capture)
        fields = (blank, blank, private, count, chosen, blank, blank, counts, slots, config, overflow)
        return got.x, got.weights, got.scales, padded, Handle.make(_PERMUTED, got.route, fields)

    @public_call
    def combine_with_unpermute(
        self,
        *,
        hidden: torch.Tensor,
        probs: MaybeTensor = None,
        handle: tuple[Any, ...] | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[torch.Tensor, MaybeTensor]:
        """Returns the plain sum of each token's rows, and `probs` as [tokens, experts]."""
        _deprecated(num_dispatched_tokens=num_dispatched_tokens)
        known, sms = Handle.check(handle, _PERMUTED, self._backend), self._combine_sms
        route, y = known.route, self._expert_rows(hidden, known)
        scalars = _arguments.floats(
            "probs", probs, self._backend.device, (hidden.shape[0],), "[the rows of hidden]"
        )
        out = _calls.combine(route, y, flag=scalars is not None, num_sms=sms)[0]
        if self._only_peers_have_probs(hidden, scalars, route):
            scalars = y.new_zeros(0, dtype=torch.float32)
        if scalars is not None:
            scalars = _calls.combine_scalars(route, with_rows(scalars, route.shape.rows), sms)
        return out, scalars

    def _only_peers_have_probs(self, hidden: torch.Tensor, probs: MaybeTensor, route: Route) -> bool:
        """Whether a rank that passed no probs must join the second combine, in which they travel.

        Callers such as torchtitan pass None for empty probs. So ranks with probs raise a flag in the rows'
        combine, and a rank with no rows waits to hear it. No kernel runs in a capture, so there the ranks
        tell each other through the group's store.
        """
        asks, peers = probs is None and hidden.shape[0] == 0, self._capturing_peers
        if not self._backend.capturing():
            return asks and bool(route.backend.flag_heard())
        if peers is None:
            return False
        peers.post(probs is not None)
        return asks and any(peers.collect())

    def _rows(
        self, hidden: Any, scales: Any, use_fp8: bool, route: Route | None
    ) -> tuple[torch.Tensor, MaybeTensor]:
        x = _arguments.matrix("hidden", hidden, self._backend.device, route.shape.tokens if route else None)
        if not use_fp8 or scales is None:
            return x, None
        return x, _arguments.matrix("scaling_factor", scales, x.device, x.shape[0])

    def _repeated_rows(self, name: str, value: Any, handle: Handle) -> int:
        """A number on the GPU is read, unless a graph is being captured."""
        if value is None or (getattr(value, "is_cuda", False) and self._backend.capturing()):
            return int(handle.route.shape.rows)
        rows = at_least(name, value, 0)
        self._check_enough(f"{name} is {rows}", rows, handle)
        return rows

    def _expert_rows(self, hidden: Any, handle: Handle) -> torch.Tensor:
        """`hidden` may have more unused rows at its end than the dispatch gave, or fewer."""
        rows = handle.route.shape.rows
        if isinstance(hidden, torch.Tensor) and hidden.dim() == 2 and hidden.shape[0] != rows:
            self._check_enough(f"hidden has {hidden.shape[0]} rows", hidden.shape[0], handle)
            hidden = with_rows(hidden, rows)
        return _arguments.expert_rows("hidden", hidden, self._backend.device, rows)

    def _check_enough(self, given: str, rows: int, handle: Handle) -> None:
        """For fewer rows than the dispatch gave, it waits for the device. A graph trusts the caller."""
        have = handle.route.shape.rows
        if rows < have and not self._backend.capturing() and rows < (used := min(_used_rows(handle), have)):
            raise ValueError(f"{given}, but the handle's dispatch filled {used} rows; pass at least those")

    def _note_shape(
        self, x: torch.Tensor, routing: torch.Tensor, slots: int, pad: int | None, ids: MaybeTensor
    ) -> HybridEpConfigInstance:
        local, topk = routing.shape[1] // self.group_size, 0 if ids is None else ids.shape[1]
        return self.update_template_config(x.shape[1], slots, local, pad, topk=topk)

    def _node_probs(self, probs: MaybeTensor, route: Route) -> MaybeTensor:
        if probs is None or self.num_of_nodes == 1:
            return probs
        by_rank = probs.split(route.shape.local_experts, 1)
        return torch.cat([by_rank[rank] for rank in self._node_ranks], 1)

    def _all_probs(self, probs: Any, rows: int, route: Route) -> torch.Tensor:
        """Spreads those of this node's experts over the route's rows and all experts."""
        ranks, local = self._node_ranks, route.shape.local_experts
        shape, meaning = (rows, len(ranks) * local), "[rows, the node's experts]"
        given = checks.tensor("probs", probs, self._backend.device, shape, meaning, torch.float32)
        given = with_rows(given.contiguous(), route.shape.rows)
        if self.num_of_nodes == 1:
            return given
        spread = given.new_zeros((route.shape.rows, route.shape.num_topk))
        for rank, part in zip(ranks, given.split(local, 1), strict=True):
            spread[:, rank * local : (rank + 1) * local] = part
        return spread
