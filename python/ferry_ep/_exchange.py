"""The public class. It checks the arguments of each call before anything is sent."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

import torch

from . import _checks, _group, _native
from ._arguments import Arguments
from ._calls import Calls
from ._errors import Error
from ._pending import Issuers, Pending
from ._results import Dispatched, Route, dispatched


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

    Construction, the calls and their halves are collective: all ranks make the same ones in the same order.

    Args:
        group: A torch.distributed group, an mpi4py communicator, or a DeviceMesh that has one dimension or
            one named "ep". The exchange uses it only here.
        num_experts: Expert `e` lives on rank `e // ceil(num_experts / ranks)`.
        hidden: The columns of a token.
        topk: The columns of `topk_idx`. A boolean map may select any number of experts.
        max_tokens: Sizes the window. A larger batch works too, in more rounds.
        device: "cuda", "cuda:N" or "cpu".
        num_sms: The most SMs that a call occupies. By default, what fills the link.
        timeout: The longest single wait for a peer, in seconds. By default FERRY_TIMEOUT, or else 300.
        transport: Between nodes: "libfabric[:PROVIDER]", "nixl[:BACKEND]", "nvshmem", "gin", or "auto" for
            FERRY_TRANSPORT or else the best that all ranks have.
        ranks_per_node: Cuts each discovered node into nodes of this size, so that one machine can stand
            for a cluster.
        direct_bytes: The size of the pool behind `empty`.
        auto_exclude: The call that raises a `PeerError` has excluded its ranks first.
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
        timeout: float | None = None,
        transport: str = "auto",
        ranks_per_node: int | None = None,
        direct_bytes: int = 0,
        auto_exclude: bool = False,
    ) -> None:
        peers = _group.adapt(group)
        config = _native.Config()
        config.window_bytes = window_bytes_for(peers.size, num_experts, hidden, topk, max_tokens)
        config.message_bytes = _native.message_bytes_for(peers.size, num_experts, hidden, topk, max_tokens)
        self._num_experts, self._hidden, self._topk = int(num_experts), int(hidden), int(topk)
        self._device = _checks.device(device)
        config.num_sms = _checks.num_sms(num_sms)
        if not isinstance(transport, str):
            raise ValueError(f'transport is {transport!r}; pass a name, such as "auto"')
        config.device, config.transport = str(self._device), transport
        config.direct_bytes = _checks.integer("direct_bytes", direct_bytes)
        if timeout is not None:
            config.timeout_seconds = _checks.seconds("timeout", timeout)
        config.auto_exclude = bool(auto_exclude)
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
        self._rank, self._weak_group, self._timeout = peers.rank, peers.process_group, config.timeout_seconds
        self._num_sms = native.num_sms()
        self._nodes = tuple(native.nodes())
        self._calls = Calls(native, self._device)
        self._status = self._calls.status()
        self._issuers = Issuers(self._calls)
        self._arguments = Arguments(
            self._device, self._num_experts, len(self._local_experts), self._hidden, self._topk
        )

    @property
    def window_bytes(self) -> int:
        """All the memory that the exchange holds on this rank."""
        return self._calls.held_bytes()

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

    @property
    def status(self) -> torch.Tensor:
        """int32 [1] on the device: 0, or 1 from the call that fails until the ranks regroup."""
        return self._status

    @property
    def excluded(self) -> list[int]:
        """The ranks that are excluded, ascending."""
        return self._calls.native.excluded()

    @property
    def step(self) -> int:
        """The step that the program is in, as it has set it; at first 0.

        After any regrouping it is the lowest among the survivors. They must all go on from there, since they
        can hear of a failure in different steps.
        """
        return self._calls.native.step

    @step.setter
    def step(self, value: int) -> None:
        self._calls.native.step = _checks.integer("step", value)

    def dispatch(
        self,
        x: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        *,
        layout: str | None = None,
        align: int = 1,
        capacity: int | None = None,
        drop: bool = False,
        route: Route | None = None,
        quantize: str | None = None,
        global_scale: torch.Tensor | None = None,
        scale_layout: str = "row",
        num_sms: int | None = None,
    ) -> Dispatched:
        """Sends each token to the ranks that hold its experts.

        Args:
            x: [tokens, hidden] in BF16, FP16, FP32 or any 1-byte type; or that and its scales, [tokens, any].
            topk_idx: [tokens, topk] int32 or int64 ids, -1 for none; or a [tokens, num_experts] bool map.
            topk_weights: FP32, shaped like `topk_idx`.
            layout: "expert" (the default) for a row per token and choice, "rank" for one per token and rank,
                or "masked" for [local experts, capacity, hidden].
            align: Pads each expert's rows with zeros to a multiple of this.
            capacity: Fixes the number of output rows (masked: of each expert), and removes the host wait.
                If more come, the combine gives NaN and an `Error` follows on all ranks.
            drop: Rows beyond `capacity` are no error: they are dropped, and left out of combine.
            route: Repeats an earlier dispatch with no host wait, in place of `topk_idx` and the four above.
            quantize: "fp8", "fp8_pow2", "mxfp8", "nvfp4" or "nvfp4_pow2": what `x` becomes on the way.
            global_scale: For the last two: one FP32 factor of all scales, on the device. Equal on all ranks.
            scale_layout: "row", "column", "packed" or "tiled".
            num_sms: In place of the exchange's, for this call.
        """
        call = self._arguments.dispatch(
            x,
            topk_idx,
            topk_weights,
            layout,
            align,
            capacity,
            drop,
            route,
            quantize,
            global_scale,
            scale_layout,
            num_sms,
        )
        return dispatched(call, self._issuers.current().dispatch(call, None), route)

    def send_dispatch(
        self,
        x: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        *,
        layout: str | None = None,
        align: int = 1,
        capacity: int | None = None,
        drop: bool = False,
        route: Route | None = None,
        quantize: str | None = None,
        global_scale: torch.Tensor | None = None,
        scale_layout: str = "row",
        num_sms: int | None = None,
    ) -> Pending[Dispatched]:
        """Queues the send half of `dispatch`. Its arguments must not change until the receive has run."""
        call = self._arguments.dispatch(
            x,
            topk_idx,
            topk_weights,
            layout,
            align,
            capacity,
            drop,
            route,
            quantize,
            global_scale,
            scale_layout,
            num_sms,
        )
        return Pending(self._issuers, call, self._issuers.current().send_dispatch(call), route)

    def combine(
        self,
        y: torch.Tensor,
        route: Route,
        weights: torch.Tensor | None = None,
        *,
        ready: torch.Tensor | None = None,
        ready_value: int = 1,
        rank_partials: bool = False,
        round_once: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """Sums each token's rows, and returns [tokens, hidden] on the token's rank.

        Args:
            y: The dispatch's rows by hidden, in BF16, FP16 or FP32. Read in place if from `empty`.
            route: The dispatch's.
            weights: One FP32 factor per row of `y`, applied before the sum.
            ready: int32 or uint32 [local experts]. An expert's rows are read once its entry is `ready_value`.
            rank_partials: Across nodes, a small batch sends each rank's sums at once, and not their sum over
                the node: more bytes, which travel between the halves. Equal on all ranks.
            round_once: Sends every row, and sums them in the order of their columns with one rounding.
                `weights` is then this rank's [tokens, topk]. Equal on all ranks, and not for a map.
            num_sms: In place of the exchange's, for this call.
        """
        call = self._arguments.combine(
            y, route, weights, ready, ready_value, rank_partials, round_once, num_sms
        )
        return self._issuers.current().combine(call, None)[0]

    def send_combine(
        self,
        y: torch.Tensor,
        route: Route,
        weights: torch.Tensor | None = None,
        *,
        ready: torch.Tensor | None = None,
        ready_value: int = 1,
        rank_partials: bool = False,
        round_once: bool = False,
        num_sms: int | None = None,
    ) -> Pending[torch.Tensor]:
        """Queues the send half of `combine`. Its arguments must not change until the receive has run."""
        call = self._arguments.combine(
            y, route, weights, ready, ready_value, rank_partials, round_once, num_sms
        )
        return Pending(self._issuers, call, self._issuers.current().send_combine(call), route)

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """A tensor in window memory, which `combine` reads in place. Use it on one stream.

        Inside `torch.compile` it is ordinary memory: the compiler would reuse it while peers still read it.
        """
        sizes = [
            _checks.integer("shape", size) for size in (shape if isinstance(shape, Sequence) else [shape])
        ]
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape is {sizes}; use sizes of 0 or more")
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"dtype is {dtype!r}; pass a torch.dtype")
        if torch.compiler.is_compiling():
            return torch.empty(sizes, dtype=dtype, device=self._device)
        size = _checks.integer("the size of shape in bytes", math.prod(sizes) * dtype.itemsize)
        return self._calls.allocate(size).view(dtype).view(sizes).detach()

    def synchronize(self) -> None:
        """Waits for this rank's queued calls, and raises if one of them failed."""
        self._calls.native.synchronize()

    def stats(self) -> dict[str, Any]:
        """Running totals for this rank. Waits for its queued calls."""
        totals = self._calls.native.stats()
        totals["expert_rows"] = totals["expert_rows"] or [0] * len(self._local_experts)
        return totals

    def exclude(self, ranks: Iterable[int]) -> None:
        """Carries on without these ranks as well: their experts drop out.

        Every rank that remains calls it, and waits up to three timeouts for the others, without the group. It
        clears any failure, so it also serves with no ranks. Routes and pending calls become void. A rank that
        names itself leaves at once. Afterwards, go on from `step`.
        """
        self._regroup("exclude").exclude(_checks.ranks(ranks))

    def include(self, ranks: Iterable[int]) -> None:
        """Like `exclude`, but lets these ranks back in. They call it too."""
        self._regroup("include").include(_checks.ranks(ranks))

    def release(self) -> None:
        """Waits for this rank's queued calls and frees its windows, until `resume`."""
        self._regroup("release").release()

    def resume(self) -> None:
        """Takes windows again. Collective, without the group. Routes stay valid."""
        self._regroup("resume").resume()

    def _regroup(self, what: str) -> _native.Exchange:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Error(f"{what} cannot run during CUDA graph capture; call it outside the capture")
        return self._calls.native

    def close(self) -> None:
        """Waits for this rank's queued calls and releases the windows. It can be repeated.

        Raises a failure that no call has raised yet.
        """
        self._calls.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exchange":
        """A copy of a model shares its exchange, as making another would be collective."""
        return self

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._calls.abandon()
        with contextlib.nullcontext() if error is None else contextlib.suppress(Error):
            self.close()
