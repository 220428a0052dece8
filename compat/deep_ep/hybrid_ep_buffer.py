"""Hybrid-EP's buffer. All its calls run on the current stream."""

import dataclasses
import warnings
from types import SimpleNamespace
from typing import Any, Final

import torch

from ferry_ep import _group
from ferry_ep._native import Output

from . import _arguments, _sizes
from ._arguments import MaybeTensor, at_least, entry
from ._handles import Handle, Later, Sources
from ._link import Link
from ._routes import Route, on_host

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


def indices_to_map(
    topk_idx: torch.Tensor, topk_weights: MaybeTensor, num_of_tokens: int, num_of_experts: int
) -> tuple[torch.Tensor, MaybeTensor]:
    """The [tokens, experts] routing map, and the weights in their experts' columns. -1 selects nothing."""
    columns, shape = (
        topk_idx.long().where(topk_idx != -1, num_of_experts),
        (num_of_tokens, num_of_experts + 1),
    )
    routing = topk_idx.new_zeros(shape, dtype=torch.bool).scatter_(1, columns, True)[:, :-1].contiguous()
    if topk_weights is None:
        return routing, None
    probs = topk_idx.new_zeros(shape, dtype=torch.float32).scatter(1, columns, topk_weights.float())
    return routing, probs[:, :-1].contiguous()


def _deprecated(**values: object) -> None:
    for name, value in values.items():
        if value is not None:
            warnings.warn(f"{name} is deprecated", DeprecationWarning, stacklevel=4)


def _expert_map(selected: torch.Tensor, least_rows: int) -> torch.Tensor:
    return torch.nn.functional.pad(selected, (0, 0, 0, max(0, least_rows - len(selected))))


def _selected(sources: Sources, local_experts: int) -> torch.Tensor:
    """[tokens received, local experts], by source rank and token."""
    origins = sources.origins()
    tokens, token_of_row = ((origins.rank << 32) + origins.token).unique(return_inverse=True)
    selected = origins.row.new_zeros((len(tokens), local_experts), dtype=torch.bool)
    selected[token_of_row, origins.expert] = True
    return selected


def _check_rows(name: str, value: Any, route: Route) -> None:
    """A count on the GPU is not read, since that would wait."""
    if value is not None and not getattr(value, "is_cuda", False) and int(value) != route.rows:
        raise ValueError(
            f"{name} is {int(value)}, but the handle's dispatch had {route.rows} rows; pass that"
        )


class HybridEPBuffer:
    @entry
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
        peers = _group.adapt(group)
        hidden, local = (
            at_least("hidden_dim", hidden_dim, 1),
            at_least("num_local_experts", num_local_experts, 1),
        )
        tokens = at_least("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0)
        dispatch_sms = at_least("num_sms_dispatch_api", num_sms_dispatch_api or 0, 0)
        combine_sms = at_least("num_sms_combine_api", num_sms_combine_api or 0, 0)
        size = _sizes.hint(peers.size, hidden, local * peers.size)
        link = self._link = Link(peers, size, node_settings=("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN",))
        self._dispatch_sms, self._combine_sms = link.sms(dispatch_sms), link.sms(combine_sms)
        self.group, self.rank, self.group_size, self.use_fp8 = group, link.rank, link.ranks, use_fp8
        self.local_rank, self.node_rank = link.neighbours.index(link.rank), link.nodes[link.rank]
        self.num_of_nodes = max(link.nodes) + 1
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = len(link.neighbours)
        config = HybridEpConfigInstance(hidden, 512, local, len(link.neighbours), self.num_of_nodes)
        self.configurer = SimpleNamespace(buffer_config=config)
        self.update_template_config(num_of_tokens_per_rank=tokens)

    def empty_jit_cache(self) -> None:
        """Does nothing: no call depends on a kernel that is compiled at run time."""

    def update_template_config(
        self,
        hidden_dim: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        num_local_experts: int | None = None,
        *tuning: Any,
        **more_tuning: Any,
    ) -> HybridEpConfigInstance:
        """Raises `configurer.buffer_config` to this shape, and returns the shape's own."""
        most: HybridEpConfigInstance = self.configurer.buffer_config
        hidden, local = hidden_dim or most.hidden_dim, num_local_experts or most.num_of_experts_per_rank
        tokens = max(most.max_num_of_tokens_per_rank, _sizes.align(num_of_tokens_per_rank or 0, 64))
        most.hidden_dim = max(most.hidden_dim, hidden)
        most.max_num_of_tokens_per_rank = tokens
        most.num_of_experts_per_rank = max(most.num_of_experts_per_rank, local)
        return HybridEpConfigInstance(hidden, tokens, local, most.num_of_ranks_per_node, most.num_of_nodes)

    @entry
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
    ) -> tuple[torch.Tensor, MaybeTensor, MaybeTensor, tuple[Any, ...]]:
        """Returns a row for each token that comes here, its probs for this node, its scales, and a handle."""
        _deprecated(num_dispatched_tokens=num_dispatched_tokens)
        link, sms = self._link, self._dispatch_sms
        route = None if handle is None else Handle.check(handle, _PLAIN).route
        x, scales = self._rows(hidden, scaling_factor, self.use_fp8, route)
        routing, probs = self._routing(x, routing_map, probs, topk_idx, topk_weights, num_of_experts, route)
        if route is not None:
            got = route.repeat(x, scales, side=probs, num_sms=sms)
        else:
            assert routing is not None
            got = link.dispatch(x, routing, routing.shape[1], "rank", scales=scales, side=probs, num_sms=sms)
            ids, (tokens, _) = got.output(Output.TOPK_IDX), routing.shape
            count = Later(lambda: ids.new_full((1,), len(ids)))
            experts = Later(lambda: _expert_map(ids >= 0, link.ranks * tokens))
            config = self._note_shape(x, routing)
            handle = Handle.make(_PLAIN, got.route, (None, None, None, count, experts, tokens, config))
        assert handle is not None
        if got.side is None or not link.across:
            return got.x, got.side, got.scales, handle
        columns = [got.side[:, each] for each in self._node_columns(got.route)]
        return got.x, torch.cat(columns, 1), got.scales, handle

    @entry
    def combine(
        self, hidden: torch.Tensor, probs: MaybeTensor = None, handle: tuple[Any, ...] | None = None
    ) -> tuple[torch.Tensor, MaybeTensor]:
        """Returns the plain sums of each token's rows of `hidden` and of `probs`."""
        link, route, sms = self._link, Handle.check(handle, _PLAIN).route, self._combine_sms
        y = _arguments.expert_rows("hidden", hidden, link.device, route.rows)
        if probs is None:
            return route.combine(y, num_sms=sms)
        columns = self._node_columns(route)
        widths = [each.stop - each.start for each in columns]
        shape = (route.rows, sum(widths))
        rows = _arguments.floats("probs", probs, link.device, shape, "[rows, the node's experts]")
        assert rows is not None
        if link.across:
            parts, rows = rows.split(widths, 1), rows.new_zeros((route.rows, route.width))
            for each, part in zip(columns, parts, strict=True):
                rows[:, each] = part
        return route.combine(y, num_sms=sms)[0], route.combine(rows, num_sms=sms)[0]

    @entry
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
        handle: tuple[Any, ...] | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> tuple[torch.Tensor, MaybeTensor, MaybeTensor, MaybeTensor, tuple[Any, ...]]:
        """Returns a row for each token and local expert, its prob and scales, padded counts, and a handle."""
        _deprecated(num_dispatched_tokens=num_dispatched_tokens, use_host_meta=use_host_meta)
        link, sms = self._link, self._dispatch_sms
        route = None if handle is None else Handle.check(handle, _PERMUTED).route
        x, scales = self._rows(hidden, scaling_factor, self.use_fp8 if use_fp8 is None else use_fp8, route)
        routing, probs = self._routing(x, routing_map, probs, topk_idx, topk_weights, num_of_experts, route)
        if handle is not None and route is not None:
            _check_rows("num_permuted_tokens", num_permuted_tokens, route)
            got = route.repeat(x, scales, probs, num_sms=sms)
            return got.x, got.weights, got.scales, None, handle

        assert routing is not None
        tokens, experts = routing.shape
        if num_of_experts_per_rank not in (None, -(-experts // link.ranks)):
            raise ValueError(
                f"num_of_experts_per_rank is {num_of_experts_per_rank}, but the routing has {experts} "
                f"experts for {link.ranks} ranks; make them agree"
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
            link.check_host_wait()
        options: dict[str, Any] = {"align": pad, "capacity": rows, "sources": True, "num_sms": sms}
        got = link.dispatch(x, routing, experts, "expert", scales=scales, weights=probs, **options)

        counts = got.device_counts()
        if blocking:
            known = counts.tolist() if got.host_counts is None else got.host_counts
            padded = on_host([_sizes.align(count, pad) for count in known], torch.int64, link.on_gpu)
        else:
            padded = _sizes.align(counts.long(), pad)
        overflow = got.output(Output.OVERFLOW)
        if rows is not None:
            overflow = overflow.ne(0).int()
        sources, per_rank = Sources.of(got, link.ranks), got.output(Output.SOURCE_COUNTS)
        local = got.route.local_experts
        count = Later(lambda: per_rank.sum(0, keepdim=True, dtype=torch.int32))
        selected = Later(lambda: _expert_map(_selected(sources, local), link.ranks * tokens))
        config = self._note_shape(x, routing)
        fields = (None, None, None, count, selected, None, None, counts, tokens, config, overflow)
        return got.x, got.weights, got.scales, padded, Handle.make(_PERMUTED, got.route, fields)

    @entry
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
        device, route = self._link.device, Handle.check(handle, _PERMUTED).route
        y = _arguments.expert_rows("hidden", hidden, device, route.rows)
        scalars = _arguments.floats("probs", probs, device, (route.rows,), "[the dispatch's rows]")
        return route.combine(y, scalars, num_sms=self._combine_sms)

    def _rows(
        self, hidden: Any, scales: Any, use_fp8: bool, route: Route | None
    ) -> tuple[torch.Tensor, MaybeTensor]:
        x = _arguments.matrix("hidden", hidden, self._link.device, route.tokens if route else None)
        if not use_fp8 or scales is None:
            return x, None
        return x, _arguments.matrix("scaling_factor", scales, x.device, x.shape[0])

    def _routing(
        self,
        x: torch.Tensor,
        routing: Any,
        probs: Any,
        ids: Any,
        weights: Any,
        experts: Any,
        route: Route | None,
    ) -> tuple[MaybeTensor, MaybeTensor]:
        """The map, unless a route replaces it, and the probs."""
        tokens, meaning = x.shape[0], "[tokens, experts]"
        if routing is None and ids is not None:
            ids = _arguments.ids(ids, x.device, tokens)
            weights = _arguments.floats("topk_weights", weights, x.device, ids.shape, "[tokens, topk]")
            experts = route.width if route else at_least("num_of_experts", experts, 1)
            routing, spread = indices_to_map(ids, weights, tokens, experts)
            probs = probs if spread is None else spread
        if route is not None:
            return None, _arguments.floats("probs", probs, x.device, (tokens, route.width), meaning)
        if routing is None:
            raise ValueError("routing_map is None; pass it, or topk_idx and num_of_experts, or a handle")
        routing = _arguments.typed("routing_map", routing, x.device, (tokens, None), meaning, torch.bool)
        return routing.contiguous(), _arguments.floats("probs", probs, x.device, routing.shape, meaning)

    def _note_shape(self, x: torch.Tensor, routing: torch.Tensor) -> HybridEpConfigInstance:
        tokens, experts = routing.shape
        return self.update_template_config(x.shape[1], tokens, -(-experts // self.group_size))

    def _node_columns(self, route: Route) -> list[slice]:
        """Of the experts on each rank of this node."""
        step = -(-route.width // self.group_size)
        ends = ((rank * step, (rank + 1) * step) for rank in self._link.neighbours)
        return [slice(min(first, route.width), min(last, route.width)) for first, last in ends]
