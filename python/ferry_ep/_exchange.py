"""The public class. It checks the arguments of each call before anything is sent."""

import contextlib
import math
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Final

import torch

from . import _autograd, _checks, _group, _native
from ._calls import ROUTING_KINDS, Calls, Dispatched, Request, Route
from ._errors import Error

_LAYOUTS: Final = {"expert": _native.Layout.EXPERT, "rank": _native.Layout.RANK}


def window_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int) -> int:
    """The window of each rank of such an exchange within one node, before it is rounded up to whole pages."""
    sizes = {
        "ranks": ranks,
        "num_experts": num_experts,
        "hidden": hidden,
        "topk": topk,
        "max_tokens": max_tokens,
    }
    return _native.window_bytes_for(*(_checks.integer(name, value) for name, value in sizes.items()))


class Exchange:
    """Dispatch and combine between the ranks of `group`.

    Construction, `dispatch` and `combine` are collective: all ranks make the same calls in the same order.

    Args:
        group: A torch.distributed group or an mpi4py communicator. It is used only here.
        num_experts: Expert `e` lives on rank `e // ceil(num_experts / ranks)`.
        hidden: The columns of a token.
        topk: The columns of `topk_idx`. A boolean map may select any number of experts.
        max_tokens: Sizes the window. A larger batch works too, in more rounds.
        device: "cuda", "cuda:N" or "cpu".
        num_sms: The most SMs that a call occupies. By default, what fills the link.
        timeout: The longest single wait for a peer, in seconds.
        transport: Between nodes: "libfabric", "libfabric:PROVIDER", or "auto" for FERRY_TRANSPORT or else
            the best that all ranks have.
        ranks_per_node: Cuts each discovered node into nodes of this size, so that one machine can stand
            for a cluster.
        direct_bytes: The size of the pool behind `empty`.
    """

    def __init__(
        self,
        group: Any,
        num_experts: int,
        hidden: int,
        topk: int,
        max_tokens: int,
        device: str | torch.device = "cuda",
        *,
        num_sms: int | None = None,
        timeout: float = 300.0,
        transport: str = "auto",
        ranks_per_node: int | None = None,
        direct_bytes: int = 0,
    ) -> None:
        peers = _group.adapt(group)
        config = _native.Config()
        config.window_bytes = window_bytes_for(peers.size, num_experts, hidden, topk, max_tokens)
        config.message_bytes = _native.message_bytes_for(peers.size, num_experts, hidden, topk, max_tokens)
        self._num_experts, self._hidden, self._topk = int(num_experts), int(hidden), int(topk)
        self._device = _checks.device(device)
        if num_sms is not None and _checks.integer("num_sms", num_sms, bits=31) < 1:
            raise ValueError(f"num_sms is {num_sms}; use 1 or more, or None for the default")
        if not isinstance(transport, str):
            raise ValueError(f'transport is {transport!r}; pass a name, such as "auto"')
        config.device, config.num_sms, config.transport = str(self._device), int(num_sms or 0), transport
        config.direct_bytes = _checks.integer("direct_bytes", direct_bytes)
        config.timeout_seconds = _checks.seconds("timeout", timeout)
        if ranks_per_node is not None:
            config.ranks_per_node = _checks.integer("ranks_per_node", ranks_per_node, bits=31)
        on_gpu = self._device.type == "cuda" and torch.cuda.is_available()
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise Error(
                "an exchange cannot be made during CUDA graph capture; construct it before the capture"
            )

        compared = False

        def all_gather(mine: bytes) -> list[bytes]:
            # The library has checked its own arguments by its first all-gather, so compare shapes then.
            nonlocal compared
            if not compared:
                peers.require_equal(
                    num_experts=self._num_experts,
                    hidden=self._hidden,
                    topk=self._topk,
                    max_tokens=int(max_tokens),
                )
                compared = True
            return peers.all_gather(mine)

        native = _native.Exchange(peers.rank, peers.size, all_gather, config)
        if self._device.type == "cuda" and not on_gpu:
            raise Error(f'device is "{device}", but this torch cannot use the GPU; install its CUDA build')
        per_rank = -(-self._num_experts // peers.size)
        self._local_experts = range(self._num_experts)[peers.rank * per_rank : (peers.rank + 1) * per_rank]
        self._window_bytes, self._num_sms = native.window_bytes(), native.num_sms()
        self._nodes = tuple(native.nodes())
        self._calls = Calls(native, self._device, self._num_experts, len(self._local_experts))

    @property
    def window_bytes(self) -> int:
        """All the memory that the exchange holds on this rank."""
        return self._window_bytes

    @property
    def num_sms(self) -> int:
        """The most SMs that a call occupies; 0 on CPU."""
        return self._num_sms

    @property
    def nodes(self) -> tuple[int, ...]:
        """Each rank's node. Nodes are numbered in the order of their lowest ranks."""
        return self._nodes

    @property
    def local_experts(self) -> range:
        """The experts that live on this rank."""
        return self._local_experts

    def dispatch(
        self,
        x: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        *,
        layout: str | None = None,
        align: int = 1,
        capacity: int | None = None,
        route: Route | None = None,
    ) -> Dispatched:
        """Sends each token to the ranks that hold its experts.

        Args:
            x: [tokens, hidden] in BF16, FP16, FP32 or any 1-byte type; or that and its scales, [tokens, any].
            topk_idx: [tokens, topk] int32 or int64 ids, -1 for none; or a [tokens, num_experts] bool map.
            topk_weights: FP32, shaped like `topk_idx`.
            layout: "expert" (the default) for a row per token and choice, "rank" for one per token and rank.
            align: In the expert layout, each expert starts at a multiple of this row.
            capacity: Fixes the number of output rows, drops those beyond it, and removes the host wait.
            route: Repeats an earlier dispatch with no host wait, in place of `topk_idx` and the three above.
        """
        data, scales = self._check_rows(x)
        how: Request | Route
        if route is None:
            how = self._check_request(len(data), topk_idx, layout, align, capacity)
            shape = tuple(how.routing.shape)
        elif topk_idx is not None or capacity is not None or align != 1:
            name = "topk_idx" if topk_idx is not None else "capacity" if capacity is not None else "align"
            raise ValueError(f"{name} was passed with route, which fixes it already; pass one or the other")
        else:
            how = self._check_route(route)
            shape = how._routing_shape
            if layout not in (None, made := "rank" if how._cells else "expert"):
                raise ValueError(f"layout is {layout!r}, but the route was made for {made!r}; leave it out")
        if topk_weights is not None:
            topk_weights = _checks.weights(
                "topk_weights", topk_weights, self._device, shape, "the routing's shape"
            )
        return _autograd.dispatch(self._calls, data, scales, topk_weights, how)

    def combine(self, y: torch.Tensor, route: Route, weights: torch.Tensor | None = None) -> torch.Tensor:
        """Sums each token's rows, and returns [tokens, hidden] on the token's rank.

        Args:
            y: [rows, hidden] in BF16, FP16 or FP32, in the dispatch's order. Read in place if from `empty`.
            route: The dispatch's.
            weights: One FP32 factor per row of `y`, applied before the sum.
        """
        rows = self._check_route(route)._rows
        _checks.tensor("y", y, self._device, (rows, self._hidden), "[the dispatch's rows, hidden]")
        if y.dtype not in _checks.SUMMABLE:
            raise ValueError(
                f"y has dtype {y.dtype}, which cannot be summed; use bfloat16, float16 or float32"
            )
        if weights is not None:
            weights = _checks.weights("weights", weights, self._device, (rows,), "one factor per row of y")
        return _autograd.combine(self._calls, y, route, weights)

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """A tensor in window memory, which `combine` reads in place. Use it on one stream."""
        sizes = [
            _checks.integer("shape", size) for size in (shape if isinstance(shape, Sequence) else [shape])
        ]
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape is {sizes}; use sizes of 0 or more")
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"dtype is {dtype!r}; pass a torch.dtype")
        native = self._calls.native
        size = _checks.integer("the size of shape in bytes", math.prod(sizes) * dtype.itemsize)
        if size == 0:
            return torch.empty(sizes, dtype=dtype, device=self._device)
        memory = native.allocate(size, -1 if self._device.type == "cpu" else self._device.index)
        return memory.view(dtype).view(sizes).detach()

    def synchronize(self) -> None:
        """Waits for this rank's queued calls, and raises if one of them failed."""
        self._calls.native.synchronize()

    def stats(self) -> dict[str, int]:
        """Running totals for this rank. Waits for its queued calls."""
        return self._calls.native.stats()

    def close(self) -> None:
        """Waits for this rank's queued calls and releases the windows. It can be repeated.

        Raises a failure that no call has raised yet.
        """
        native = self._calls.detach()
        if native is not None:
            native.finish()

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with contextlib.nullcontext() if error is None else contextlib.suppress(Error):
            self.close()

    def _check_rows(self, x: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        scales = None
        if isinstance(x, tuple | list):
            if len(x) != 2:
                raise ValueError(f"x has {len(x)} parts; pass a tensor, or (data, scales)")
            x, scales = x
        one_byte = isinstance(x, torch.Tensor) and x.element_size() == 1
        # A byte may hold two 4-bit values.
        packed = one_byte and x.shape[1:] == ((self._hidden + 1) // 2,)
        data = _checks.tensor(
            "x", x, self._device, (None, None if packed else self._hidden), "[tokens, hidden]"
        )
        if not one_byte and data.dtype not in _checks.SUMMABLE:
            raise ValueError(f"x has dtype {data.dtype}; use bfloat16, float16, float32 or a 1-byte type")
        if scales is not None:
            _checks.tensor("scales", scales, self._device, (len(data), None), "[tokens, scales]")
        return data, scales

    def _check_request(self, tokens: int, topk_idx: Any, layout: Any, align: Any, capacity: Any) -> Request:
        if topk_idx is None:
            raise ValueError("topk_idx is None; pass the routing, or the route of an earlier dispatch")
        if isinstance(topk_idx, torch.Tensor) and topk_idx.dtype is torch.bool:
            width, meaning = self._num_experts, "[tokens, num_experts]"
        else:
            width, meaning = self._topk, "[tokens, topk]"
        routing = _checks.tensor("topk_idx", topk_idx, self._device, (tokens, width), meaning)
        if routing.dtype not in ROUTING_KINDS:
            raise ValueError(f"topk_idx has dtype {routing.dtype}; pass int32 or int64 ids, or a bool map")
        if layout not in (None, *_LAYOUTS):
            raise ValueError(f'layout is {layout!r}; use "expert" or "rank"')
        return Request(
            routing.contiguous(),
            _LAYOUTS[layout or "expert"],
            _checks.integer("align", align),
            None if capacity is None else _checks.integer("capacity", capacity),
        )

    @staticmethod
    def _check_route(route: Any) -> Route:
        if not isinstance(route, Route):
            raise ValueError(f"route is a {type(route).__name__}; pass the .route of what dispatch returned")
        return route
