"""The public calls, whole or in halves, eager or compiled. Arguments are checked before anything is sent."""

import contextlib
import datetime
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from . import _balancing, _checks, _given_outputs, _group, _handles, _joining, _native, _ops, _ownership
from ._arguments import Arguments, Options
from ._autograd import public_result
from ._backend import Backend
from ._errors import Error
from ._launch_cache import LaunchCache
from ._native import PendingCall
from ._pending import Pending
from ._replicator import Replicator
from ._requests import Call, DispatchCall
from ._results import Dispatched, Route


def window_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int) -> int:
    """The window of each rank of such an exchange within one node, before it is rounded up to whole pages."""
    names = "ranks", "num_experts", "hidden", "topk", "max_tokens"
    return _native.window_bytes_for(
        *map(_checks.integer, names, (ranks, num_experts, hidden, topk, max_tokens))
    )


class Exchange:
    """Dispatch and combine between the ranks of `group`.

    Construction, the calls and their halves are collective: all ranks make the same ones in the same order.

    Args:
        group: A torch.distributed group, an mpi4py communicator, or a DeviceMesh that has one dimension or
            one named "ep". The exchange uses it only here, and to `grow`.
        num_experts: Expert `e` lives on rank `e // ceil(num_experts / ranks)`.
        hidden: The columns of a token.
        topk: The columns of `topk_idx`. A boolean map may select any number of experts.
        max_tokens: Sizes the window. A larger batch works too, in more rounds.
        device: "cuda", "cuda:N" or "cpu", or the index of a GPU.
        num_sms: The most SMs that a call occupies. By default, what fills the link.
        timeout: The longest single wait for a peer, in seconds. By default FERRY_TIMEOUT, or else 300.
        transport: Between nodes: "libfabric[:PROVIDER]", "nixl[:BACKEND]", "nvshmem", "gin", or "auto" for
            FERRY_TRANSPORT or else the best that all ranks have.
        ranks_per_node: Cuts each discovered node into nodes of this size, so that one machine can stand
            for a cluster.
        direct_bytes: The size of the direct pool, behind `pool` and `empty`.
        auto_exclude: The call that raises a `PeerError` has excluded its ranks first.
        grow: Calls may have any hidden size and top-k. If one does not fit the window, all ranks open a
            larger one through `group`, and keep the old one for the shapes that fit it.
        window_bytes: Makes the window at least this large. Equal on all ranks.
        round_once: Makes room for a combine with `round_once` to travel between its halves, whatever the
            routing. Equal on all ranks.
        large_batches: Says that batches beyond `max_tokens` will come too, so that by default they take a
            local pass.
        max_ranks: The ranks that the exchange can have, among which the experts are divided. The places after
            the group's start out excluded: see `invite`.
        spare_experts: Gives each rank this many spare slots, after its local experts. Each dispatch fills
            them with replicas of hot experts, to even out the ranks' loads. See `replicate`.
        expert_bytes: The size of one expert's weights. With it, a replica is made only if it takes enough
            rows to pay for the copy.
    """

    def __init__(
        self,
        group: Any,
        num_experts: int,
        hidden: int,
        topk: int,
        max_tokens: int,
        device: str | int | torch.device = "cuda",
        *,
        num_sms: int | None = None,
        timeout: float | datetime.timedelta | None = None,
        transport: str = "auto",
        ranks_per_node: int | None = None,
        direct_bytes: int = 0,
        auto_exclude: bool = False,
        grow: bool = False,
        window_bytes: int = 0,
        round_once: bool = False,
        large_batches: bool = False,
        max_ranks: int | None = None,
        spare_experts: int = 0,
        expert_bytes: int | None = None,
    ) -> None:
        self._shared_arguments = _joining.shared_arguments(locals())
        peers = _group.adapt(group).with_places(max_ranks)
        balancing = _balancing.settings(num_experts, spare_experts, expert_bytes)
        slots = num_experts if balancing is None else balancing.slots(peers.size)
        config = _native.Config()
        config.window_bytes = max(
            window_bytes_for(peers.size, slots, hidden, topk, max_tokens),
            _checks.integer("window_bytes", window_bytes),
        )
        config.message_bytes = _native.message_bytes_for(peers.size, slots, hidden, topk, max_tokens)
        round_once = _checks.flag("round_once", round_once)
        config.size_low_latency(peers.size, slots, hidden, topk, max_tokens, round_once)
        config.large_batches = _checks.flag("large_batches", large_batches)
        self._num_experts, self._hidden, self._topk = int(num_experts), int(hidden), int(topk)
        self._device = _checks.device(device)
        config.num_sms = _checks.num_sms(num_sms)
        if not isinstance(transport, str):
            raise ValueError(f'transport is {transport!r}; pass a name, such as "auto"')
        config.device, config.transport = str(self._device), transport
        config.direct_bytes = _checks.integer("direct_bytes", direct_bytes)
        if timeout is not None:
            config.timeout_seconds = _checks.seconds("timeout", timeout)
        config.auto_exclude, config.grow = (
            _checks.flag("auto_exclude", auto_exclude),
            _checks.flag("grow", grow),
        )
        if ranks_per_node is not None:
            config.ranks_per_node = _checks.integer("ranks_per_node", ranks_per_node, bits=31)
        on_gpu = self._device.type == "cuda" and torch.cuda.is_available()
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise Error(
                "an exchange cannot be made during CUDA graph capture; construct it before the capture"
            )

        shape = {"num_experts": self._num_experts, "hidden": self._hidden, "topk": self._topk}
        shape |= {"max_tokens": int(max_tokens), "spare_experts": int(spare_experts)}
        shape["expert_bytes"] = int(expert_bytes or 0)

        has_pool = config.direct_bytes > 0
        # A new process takes no part in the all-gathers.
        pools = [isinstance(peers, _joining.Invited) and peers.all_have_pools]

        # With `grow` the library keeps this, so a reference to `self` would keep the exchange for ever.
        def all_gather(mine: bytes) -> list[bytes]:
            # The library has checked its own arguments by its first all-gather, so compare shapes then.
            if shape:
                peers.require_equal(**shape)
                shape.clear()
                pools[:] = peers.all_gather(has_pool)
            return peers.all_gather(mine)

        native = peers.connect(all_gather, config)
        self._all_have_pools = all(pools)
        if self._device.type == "cuda" and not on_gpu:
            raise Error(f'device is "{device}", but this torch cannot use the GPU; install its CUDA build')
        self._local_experts = _ownership.local_experts(self._num_experts, peers.size, peers.rank)
        self._weak_group, self._timeout = peers.process_group, config.timeout_seconds
        self._auto_exclude = config.auto_exclude
        self._backend = Backend(native, peers.rank, self._device)
        self._status = native.status(self._backend.cuda_index).view(torch.int32)
        self._traced = _ops.Traced(_handles.wrap(self._backend))
        self._dispatches, self._combines = LaunchCache(), LaunchCache()
        # Python calls these faster than it would look up the methods.
        self._known_dispatch, self._known_combine = self._dispatches.start, self._combines.start
        columns = (None, None) if grow else (self._hidden, self._topk)
        self._arguments = Arguments(self._device, self._num_experts, len(self._local_experts), *columns)
        self._replicator: Replicator | None = None
        if balancing is not None:
            native.enable_balancing(balancing)
            self._arguments, self._replicator = _balancing.parts(
                self._arguments, self._backend, self._traced, slots, self._hidden
            )

    @classmethod
    def join(
        cls,
        ticket: str,
        device: str | int | torch.device | None = None,
        *,
        wait: bool = True,
        timeout: float | datetime.timedelta | None = None,
    ) -> "Exchange":
        """In a new process, which needs no group: takes the place that a ticket of `invite` is for.

        It prepares while the members go on with their calls, and returns once they `include` this rank.

        Args:
            ticket: It carries the other arguments of the exchange.
            device: Of the group's kind. By default the CPU, or the current GPU.
            wait: If False, it returns when it has prepared, as an excluded rank that calls `include` itself.
            timeout: How long to wait to be included. By default three of the group's timeouts.
        """
        return cls(**_joining.arguments_to_join(cls, ticket, device, wait, timeout))

    @property
    def rank(self) -> int:
        return self._backend.rank

    @property
    def backend(self) -> Backend:
        """The exchange below its checks and autograd, for other interfaces. See `ferry_ep.backend`."""
        return self._backend

    @property
    def window_bytes(self) -> int:
        """All the memory that the exchange holds on this rank."""
        return self._backend.window_bytes()

    @property
    def num_sms(self) -> int:
        """The most SMs that a call occupies; 0 on CPU."""
        return self._backend.num_sms

    @property
    def nodes(self) -> tuple[int, ...]:
        """Each rank's node. Nodes are numbered in the order of their lowest ranks."""
        return self._backend.nodes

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
        return self._backend.native.excluded()

    @property
    def joining(self) -> list[int]:
        """The excluded ranks that wait to be included, ascending. New processes among them have prepared."""
        return self._backend.native.joining()

    @property
    def step(self) -> int:
        """The step that the program is in, as it has set it; at first 0.

        After any regrouping it is the lowest among the survivors. They must all go on from there, since they
        can hear of a failure in different steps.
        """
        return self._backend.native.step

    @step.setter
    def step(self, value: int) -> None:
        self._backend.native.step = _checks.integer("step", value)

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
        out: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
        direct_gradient: bool = False,
    ) -> Dispatched:
        """Sends each token to the ranks that hold its experts.

        Args:
            x: [tokens, hidden] in BF16, FP16, FP32 or any 1-byte type; or that and its scales, [tokens, any].
            topk_idx: [tokens, topk] int32 or int64 ids, -1 for none; or a [tokens, num_experts] bool map.
            topk_weights: FP32, shaped like `topk_idx`.
            layout: "expert" (the default) for a row per top-k entry, "rank" for one per token and rank,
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
            out: Becomes the result's `x`, or its `x` and `scales`. It needs `capacity` or `route`.
            direct_gradient: The backward pass returns the gradient of `topk_weights` in a call of its own.
                That of the rows can then be read in place, if it is in the direct pool. Equal on all ranks.
        """
        options = layout, align, capacity, drop, quantize, scale_layout, num_sms
        result: Dispatched = self._dispatch(
            x, topk_idx, topk_weights, route, global_scale, out, options, direct_gradient, False
        )
        return result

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
        out: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None = None,
        direct_gradient: bool = False,
    ) -> Pending[Dispatched]:
        """Queues the send half of `dispatch`. Its arguments must not change until the receive has run."""
        options = layout, align, capacity, drop, quantize, scale_layout, num_sms
        result: Pending[Dispatched] = self._dispatch(
            x, topk_idx, topk_weights, route, global_scale, out, options, direct_gradient, True
        )
        return result

    def combine(
        self,
        y: torch.Tensor,
        route: Route,
        weights: torch.Tensor | None = None,
        *,
        ready: torch.Tensor | None = None,
        ready_value: int = 1,
        ready_rows: int = 0,
        rank_partials: bool = False,
        round_once: bool = False,
        quantize: str | None = None,
        num_sms: int | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Sums each token's rows, and returns [tokens, hidden] on the token's rank.

        Args:
            y: The dispatch's rows by hidden, in BF16, FP16 or FP32. Read in place if in the direct pool.
            route: The dispatch's.
            weights: One FP32 factor per row of `y`, applied before the sum.
            ready: int32 or uint32 [local experts]. An expert's rows are read once its entry is `ready_value`.
            ready_rows: In the masked layout: if not 0, each block of this many rows has its own entry, and
                `ready` is [local experts, ceil(capacity / ready_rows)].
            rank_partials: Across nodes, a small batch sends each rank's sums at once, and not their sum over
                the node: more bytes in fewer steps. A call in halves does so anyway. Equal on all ranks.
            round_once: Sends every row, and sums them in the order of their columns with one rounding.
                `weights` is then this rank's [tokens, topk]. Equal on all ranks, and not for a map.
            quantize: "fp8" quantises each rank's sum for a token, and across nodes each node's too. That
                halves the bytes that travel, for an error of about 3% (across nodes 4%). Gradients are those
                of the exact sum. Equal on all ranks.
            num_sms: In place of the exchange's, for this call.
            out: Becomes the result.
        """
        options = ready_value, rank_partials, round_once, num_sms, ready_rows, quantize
        result: torch.Tensor = self._combine(y, route, weights, ready, out, options, False)
        return result

    def send_combine(
        self,
        y: torch.Tensor,
        route: Route,
        weights: torch.Tensor | None = None,
        *,
        ready: torch.Tensor | None = None,
        ready_value: int = 1,
        ready_rows: int = 0,
        rank_partials: bool = False,
        round_once: bool = False,
        quantize: str | None = None,
        num_sms: int | None = None,
        out: torch.Tensor | None = None,
    ) -> Pending[torch.Tensor]:
        """Queues the send half of `combine`. Its arguments must not change until the receive has run."""
        options = ready_value, rank_partials, round_once, num_sms, ready_rows, quantize
        result: Pending[torch.Tensor] = self._combine(y, route, weights, ready, out, options, True)
        return result

    def replicate(self, weight: torch.Tensor, route: Route) -> torch.Tensor:
        """Collective: returns the weights of the experts that a dispatch put into this rank's spare slots.

        The gradient of a replica is added to its expert's, so all ranks must use the result alike. An empty
        slot is undefined, or zero while gradients are enabled.

        Args:
            weight: [local experts, ...] of any type. The result is [spare slots, ...].
            route: The dispatch's. Its `spare_experts` says which experts these are.
        """
        return self._require_replicator()(weight, route)

    def _require_replicator(self) -> Replicator:
        if self._replicator is None:
            raise ValueError("the exchange has spare_experts=0; construct it with 1 or more to replicate")
        return self._replicator

    def _dispatch(
        self,
        x: Any,
        ids: Any,
        weights: Any,
        route: Any,
        global_scale: Any,
        out: Any,
        options: Options,
        direct_gradient: Any,
        split: bool,
    ) -> Any:
        if is_dynamo_compiling() or _len_torch_dispatch_stack() > 0:  # `_ops.tracing`, without its call.
            return self._trace(
                self._arguments.dispatch(x, ids, weights, route, global_scale, options, out, direct_gradient),
                split,
            )
        data, scales = x if type(x) is not Tensor and isinstance(x, tuple) and len(x) == 2 else (x, None)
        tensors: tuple[Any, ...] = data, weights, ids, scales, global_scale
        if out is not None:
            tensors += out if isinstance(out, tuple) and len(out) == 2 and out[1] is not None else (out, None)
        settings = (
            options,
            direct_gradient,
            split,
            is_grad_enabled(),
            None if route is None else getattr(route, "shape", route),
        )
        pending = self._known_dispatch(settings, tensors, route)
        if pending is None:
            call = self._arguments.dispatch(
                x, ids, weights, route, global_scale, options, out, direct_gradient
            )
            self._dispatches.add(settings, tensors, call, pending := self._backend.start(call, split))
        if out is not None:
            _given_outputs.note_written(pending.call)
        return pending.make_public(self._backend, self._traced) if split else self._result(pending)

    def _combine(
        self, y: Any, route: Any, weights: Any, ready: Any, out: Any, options: Options, split: bool
    ) -> Any:
        if is_dynamo_compiling() or _len_torch_dispatch_stack() > 0:  # `_ops.tracing`, without its call.
            return self._trace(self._arguments.combine(y, route, weights, ready, options, out), split)
        try:
            shape = route.shape
        except AttributeError:  # The checks will say what is wrong.
            shape = None
        tensors, settings = (y, weights, None, out, ready), (options, split, shape)
        pending = self._known_combine(settings, tensors, route)
        if pending is None:
            call = self._arguments.combine(y, route, weights, ready, options, out)
            self._combines.add(settings, tensors, call, pending := self._backend.start(call, split))
        if out is not None:
            _given_outputs.note_written(pending.call)
        return pending.make_public(self._backend, self._traced) if split else self._result(pending)

    def _result(self, pending: PendingCall) -> Any:
        call = pending.call
        if type(call) is DispatchCall and call.routing is not None:
            # Only as a tensor can the route enter a compiled function.
            pending.result.route._plan = self._backend.launcher.wrap(pending.started)
        return public_result(self._backend, call, pending.result, is_grad_enabled())

    def _trace(self, call: Call, split: bool) -> Any:
        if call.out is not None and split:
            raise ValueError("out was passed to a send half inside torch.compile; leave it out")
        if call.out is not None:
            return _given_outputs.copy_into(call, self._trace(_given_outputs.without(call), False))
        if split:
            return Pending(self._backend, self._traced, call, self._traced.send(call))
        return self._traced.public_result(call, None)

    def pool(self) -> contextlib.AbstractContextManager[None]:
        """Within it, this thread's new tensors lie in window memory, which `combine` reads in place.

        Put it around the experts' last GEMM alone. A tensor gets ordinary memory if it has at most 1 MiB or
        does not fit, and so do all on CPU and inside `torch.compile`.
        """
        return contextlib.nullcontext() if torch.compiler.is_compiling() else self._backend.pool()

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """A tensor in window memory, which `combine` reads in place. Use it on one stream.

        Inside `torch.compile` it is ordinary memory, since the compiler plans its own buffers.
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
        return self._backend.allocate(size).view(dtype).view(sizes).detach()

    def synchronize(self) -> None:
        """Waits for this rank's queued calls, and raises if one of them failed."""
        self._backend.native.synchronize()

    def check(self) -> None:
        """Raises if a call has failed, met a bad id or lost rows.

        Until then it does not wait, so it suits a loop of replays.
        """
        if self._backend.native.failed():
            self.synchronize()

    def stats(self) -> dict[str, Any]:
        """Running totals for this rank. Waits for its queued calls."""
        totals = self._backend.native.stats()
        totals["expert_rows"] = totals["expert_rows"] or [0] * len(self._local_experts)
        return totals

    def exclude(self, ranks: Iterable[int]) -> None:
        """Carries on without these ranks as well: their experts drop out.

        Every rank that remains calls it, and waits up to three timeouts for the others, without the group. It
        clears any failure, so it also serves with no ranks. Routes and pending calls become void. A rank that
        names itself leaves at once. Afterwards, go on from `step`.
        """
        try:
            self._regroup("exclude").exclude(_checks.ranks(ranks))
        finally:
            self._backend.read_properties()  # It undoes any nodes that a failed `include` has left.

    def include(self, ranks: Iterable[int], *, recapture: bool = False) -> None:
        """Like `exclude`, but lets these ranks back in. They call it too, or `join`.

        If one does not come, the members carry on without it, and raise a `PeerError` unless they
        `auto_exclude`. With `recapture`, a new process may change the `nodes`, which voids captured graphs.
        """
        try:
            self._regroup("include").include(_checks.ranks(ranks), _checks.flag("recapture", recapture))
        finally:
            self._backend.read_properties()

    def invite(self, rank: int) -> str:
        """Local. Returns a ticket for an excluded rank's place: a secret, which is good for one `join`."""
        return _joining.invite(self._backend.native, rank, self._shared_arguments, self._all_have_pools)

    def release(self) -> None:
        """Waits for this rank's queued calls and frees its windows, until `resume`."""
        self._regroup("release").release()

    def resume(self) -> None:
        """Takes windows again. Collective, without the group. Routes stay valid."""
        self._regroup("resume").resume()

    def _regroup(self, what: str) -> _native.Exchange:
        if self._backend.capturing():
            raise Error(f"{what} cannot run during CUDA graph capture; call it outside the capture")
        self._backend.torch_pool.before_regrouping(what == "release")
        return self._backend.native

    def close(self) -> None:
        """Waits for this rank's queued calls and releases the windows. It can be repeated.

        Raises a failure that no call has raised yet.
        """
        self._backend.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exchange":
        """A copy of a model shares its exchange, as making another would be collective."""
        return self

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._backend.abandon()
        with contextlib.nullcontext() if error is None else contextlib.suppress(Error):
            self.close()
