"""Decode calls that carry on without a rank, and lose nothing but its experts.

A failure ends the open calls on all ranks, and the survivors regroup. They may be in different calls, so
each keeps a log of its last few. All then go through their logs again from the earliest call that any of them
has not finished. The host waits for each half, to learn of a failure before the caller reads a result.

A change of masks is applied in the same way: the rank that made it regroups, and the others join it.

In a graph no host can step in, so the kernels skip a silent rank. Once a graph has been captured, any peer
may be replaying one. So all calls then skip, and the ranks regroup only when they know that no peer is: in a
barrier, or after a combine in which no rank objected. With spare slots no call skips, since ranks that
skipped a peer at different moments would make different plans. There the replay fails, and the ranks regroup
after it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Final, NamedTuple

import torch

from . import _checks
from ._arguments import Arguments
from ._errors import Error, PeerError
from ._exchange import Exchange
from ._group import Group
from ._launch import with_copied_inputs
from ._repeatable import Barrier, Combine, Dispatch, Membership, Repeatable, RepeatablePlan, without_ranks
from ._repeatable_balancing import Balance, Replicate
from ._replicator import Moves
from ._requests import CombineCall, DispatchCall
from ._results import Dispatched, Route

_IN_A_GRAPH: Final = -1  # As a rank's step: a replay failed, and its calls cannot be made again.
_WATCH_SECONDS: Final = 0.1


class _Masks:
    """Each rank has its own masks, and changes them when it likes.

    A mask takes effect at once on this rank's tokens: their ids on the masked rank become -1. Whether the
    ranks also stop waiting for that rank is decided when they regroup.
    """

    def __init__(self, ranks: int, device: torch.device) -> None:
        self.wanted: set[int] = set()  # As the caller has set them, and as failures have.
        self.excluded: set[int] = set()  # These stay masked until they are back, whatever is wanted.
        with torch.inference_mode(False):
            # They are on the device so that graphs follow them. A graph also sets that of a rank it skips.
            self.flags = torch.zeros(ranks, dtype=torch.bool, device=device)

    def set(self, wanted: Iterable[int], excluded: Iterable[int]) -> None:
        before = self.wanted | self.excluded
        self.wanted, self.excluded = set(wanted), set(excluded)
        self.write_flags(before ^ (self.wanted | self.excluded))

    def write_flags(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.flags[rank].fill_(rank in self.wanted or rank in self.excluded)


class _Half(NamedTuple):
    call: Repeatable
    sends: bool


class Recovery:
    """Makes the calls of `exchange` in the masked layout, and makes them again if a rank fails in one.

    The exchange needs `auto_exclude`, and all its calls must go through here. None records a gradient.
    """

    def __init__(self, exchange: Exchange) -> None:
        if not isinstance(exchange, Exchange):
            raise ValueError(f"exchange is {exchange!r}; pass an Exchange with auto_exclude=True")
        if not exchange._auto_exclude:
            raise ValueError("the exchange has auto_exclude=False; construct it with auto_exclude=True")
        if exchange.rank in exchange.excluded:
            raise ValueError(
                f"the exchange's rank, {exchange.rank}, is excluded, so its sums would lack the other ranks' "
                f"experts; call include([{exchange.rank}]) first"
            )
        self._exchange, self._backend = exchange, exchange.backend
        self._balances = exchange._replicator is not None
        self._masks = _Masks(self._backend.ranks, self._backend.device)
        self._members = Membership(self._backend)
        self._alone: Exchange | None = None
        self._log: list[_Half] = []
        self._next = 0  # In the log: the first half that is still to be made in this membership.
        self._offset = (
            0  # A call's index, less the exchange's count of calls, which restarts at a regrouping.
        )
        self._applied: set[int] = set()  # The masks that were wanted at the last regrouping.
        self._captured = False
        self._queries_masks = False  # Whether the program ever has, and so hears of a failed replay that way.
        self._unused_balance: Balance | None = None  # Its dispatch was refused, and the peers wait in that.
        self._skipped: set[int] = set()  # By graphs, since the last regrouping.
        self._lock, self._closed = threading.RLock(), threading.Event()
        if exchange.excluded or exchange.step != 0:
            self._regrouped(None)  # It has empty places, or has joined ranks that are past their first call.
        self._tell_masks()
        threading.Thread(target=_watch, args=(weakref.ref(self), self._closed), daemon=True).start()

    @torch.no_grad()
    def dispatch(
        self,
        x: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        topk_idx: torch.Tensor,
        *,
        capacity: int,
        quantize: str | None = None,
        global_scale: torch.Tensor | None = None,
        scale_layout: str = "row",
    ) -> Dispatched:
        """Like `Exchange.dispatch` with ids and `layout="masked"`."""
        options = "masked", 1, capacity, False, quantize, scale_layout, None
        call = Arguments.dispatch(self._exchange._arguments, x, topk_idx, None, None, global_scale, options)
        got, receive = self.send_dispatch(call)
        receive()
        return got

    @torch.no_grad()
    def replicate(self, weight: torch.Tensor, route: Route) -> torch.Tensor:
        """Like `Exchange.replicate`. A peer may need `weight` again until the next call has ended."""
        replicator = self._exchange._require_replicator()
        replicator.check(weight)
        if not isinstance(route, Route) or not isinstance(route._plan, RepeatablePlan) or not route.replicas:
            raise ValueError(f"route is {route!r}; pass the .route of what this Recovery's dispatch returned")
        if route._plan.ranges is None:
            raise ValueError("route is from a dispatch that has not been received; call its hook first")
        slots = replicator.spare_slots
        moves = Moves(route.replicas, None, slots)
        # A failed rank's experts leave gaps among the filled slots, which the expert layout would close.
        self._send(call := Replicate(lambda: replicator.send(weight, moves, slots, masked=True)))
        self._receive(call)
        spare, call.result = call.result, None
        return weight.new_empty((slots, *weight.shape[1:])) if spare is None else spare

    @torch.no_grad()
    def combine(self, y: torch.Tensor, route: Route, topk_weights: torch.Tensor) -> torch.Tensor:
        """Like `Exchange.combine` with `round_once`. The experts of masked ranks are left out."""
        call = self._exchange._arguments.combine(y, route, topk_weights, None, (1, True, True, None, 0, None))
        out, receive = self.send_combine(call)
        receive()
        return out

    def send_dispatch(self, call: DispatchCall) -> tuple[Dispatched, Callable[[], None]]:
        """Queues the send half of a new, masked dispatch. Returns its result, and its receive half."""
        shape = call.route.shape
        if call.routing is None or shape.is_map or shape.layout != "masked":
            raise ValueError('this dispatch cannot be repeated; pass expert ids, with layout="masked"')
        if shape.num_experts % self._backend.ranks != 0:
            raise ValueError(f"num_experts is {shape.num_experts}; use a multiple of {self._backend.ranks}")
        if self._unused_balance is None:
            self._apply_changed_masks(peers_may_replay=self._captured)
        flags = self._masks.flags.clone()
        ids = without_ranks(call.routing, call.route, flags)
        call = with_copied_inputs(call._replace(routing=None))
        call = call._replace(routing=ids, sources=True, max_tokens=0)
        self._send(dispatch := Dispatch(self._balanced(call) if self._balances else call, flags))
        self._unused_balance = None
        return dispatch.result(), lambda: self._receive(dispatch)

    def _balanced(self, call: DispatchCall) -> DispatchCall:
        if self._unused_balance is not None:
            with self._lock:
                return self._unused_balance.by_slots(call)
        balance = Balance(self._backend, call)
        call = balance.by_slots(call)
        self._send(balance)
        self._receive(balance)
        self._unused_balance = balance
        return call

    def send_combine(self, call: CombineCall) -> tuple[torch.Tensor, Callable[[], None]]:
        """The same for a combine with top-k weights that rounds once."""
        plan, shape, y = call.route._plan, call.route.shape, call.y
        if not isinstance(plan, RepeatablePlan) or call.weights is None:
            raise ValueError(
                "this combine cannot be repeated; pass topk_weights, and a route of this Recovery"
            )
        if plan.ranges is None:
            raise ValueError("route is from a dispatch that has not been received; call its hook first")
        if self._balances and call.topk_idx is not None:
            raise ValueError("topk_idx is given, but the exchange has spare_experts; leave it out")
        ids = plan.call.routing if call.topk_idx is None else call.topk_idx
        assert ids is not None
        if (out := call.out) is None:
            out = self._backend.empty_rows(y, (shape.tokens, y.shape[2]), y.dtype)
        asks = self._asks_to_regroup()
        call = call._replace(
            flag=not asks and (self._captured or self._backend.capturing()),  # It objects.
            weights=call.weights.clone(),
            topk_idx=without_ranks(ids, call.route, self._masks.flags | plan.flags),
            out=out,
            always_copy=not self._backend.capturing(),
        )
        self._send(combine := Combine(call, self._masks.flags))

        def receive() -> None:
            self._receive(combine)
            if asks:
                self._regroup_unless_objected(combine, members)

        members = self._members
        return out, receive

    def barrier(self) -> None:
        """Waits for the ranks that are not excluded."""
        self._apply_changed_masks(peers_may_replay=False)
        self._send(barrier := Barrier())
        self._receive(barrier)

    def update_mask(self, rank: int, masked: bool) -> None:
        """Local. A masked rank's experts drop out of this rank's sums at once."""
        number, masks = _checks.rank("rank", rank, self._backend.ranks), self._masks
        with self._lock:
            self._note_skips() if masked else self._note_before_unmasking()
            masks.set(masks.wanted | {number} if masked else masks.wanted - {number}, masks.excluded)
            self._applied |= masks.excluded & {number}  # So that the next call asks for it again.
            self._tell_masks()

    def clear_masks(self) -> None:
        with self._lock:
            self._note_before_unmasking()
            self._masks.set((), self._masks.excluded)
            self._applied |= self._masks.excluded
            self._tell_masks()

    def apply_unmasking(self) -> None:
        """Lets unmasked ranks return, as the next dispatch outside a graph would. It waits for the stream."""
        self._apply_changed_masks(peers_may_replay=self._captured)

    def query_masks(self, mask_status: torch.Tensor) -> None:
        """Sets this int32 [ranks] to 1 for each masked rank, in stream order.

        It waits only after a failure. A replay that is still queued, and then fails, has no expert's rows, so
        it sets all ranks. The next query then has the ranks that failed.
        """
        backend = self._backend
        _checks.tensor("mask_status", mask_status, backend.device, (backend.ranks,), "[ranks]", torch.int32)
        with self._lock, torch.inference_mode():  # The tensor may have been made in that mode.
            self._queries_masks, is_eager = True, not backend.capturing()
            may_be_replaying = self._captured and self._members.in_group
            if is_eager and may_be_replaying and not (self._native.failed() or self._native.awaited()):
                torch.maximum(self._masks.flags, self._exchange.status, out=mask_status)
                return
            if is_eager:
                self._retry(self._next_index)
                self._note_skips()
                self._join_if_awaited()
            mask_status.copy_(self._masks.flags)

    def check(self) -> None:
        """Raises if a replay has given NaN, unless the program learns of that from `query_masks`.

        The ranks have then regrouped. It waits only after a failure, so it suits a loop of replays.
        """
        if self._queries_masks or not self._captured or self._backend.closed or not self._native.failed():
            return
        with self._lock, torch.inference_mode():
            # Calls outside a graph deal with their own failures before they release the lock.
            if not self._members.in_group or self._backend.capturing() or not self._native.failed():
                return
            try:
                self._next_index()
            except PeerError as error:
                self._regrouped(error)
                self._retry()
                raise

    def close(self) -> None:
        """Serves any peer that still needs one of this rank's calls, and closes the exchange."""
        with self._lock:
            self._closed.set()
            with contextlib.suppress(Error):
                self._join_if_awaited()
        self._log.clear()
        self._exchange.close()
        if self._alone is not None:
            self._alone.close()

    def _wants_ranks_out(self) -> bool:
        return bool(self._skipped or self._masks.wanted - self._applied - self._masks.excluded)

    def _can_regroup(self) -> bool:
        """With no call open, no survivor can need one that a returning rank has not seen."""
        return not self._backend.capturing() and all(half.call.done for half in self._log)

    def _apply_changed_masks(self, peers_may_replay: bool) -> None:
        """Runs before a call that needs no route."""
        with self._lock:
            self._note_skips()
            self.check()
            wanted, excluded = self._masks.wanted, self._masks.excluded
            # A returning rank must join before the call, or it would be a call behind the others.
            returns = (self._applied & excluded | self._skipped) - wanted
            can_wait = peers_may_replay and self._members.in_group and self._backend.rank not in wanted
            if (returns or (self._wants_ranks_out() and not can_wait)) and self._can_regroup():
                self._retry(self._apply_masks, once=True)

    def _asks_to_regroup(self) -> bool:
        with self._lock:
            return (
                self._captured and self._members.in_group and self._wants_ranks_out() and self._can_regroup()
            )

    def _regroup_unless_objected(self, combine: Combine, members: Membership) -> None:
        with self._lock:
            is_last = all(half.call.index <= combine.index for half in self._log)
            if is_last and self._members is members and not self._backend.flag_heard():
                self._retry(self._apply_masks, once=True)

    def _send(self, call: Repeatable) -> None:
        with self._lock:
            if self._backend.capturing():
                self._captured = True
                self._send_half(call, self._members)
                return
            call.index = self._retry(self._next_index)
            self._append(_Half(call, True))

    def _send_half(self, call: Repeatable, members: Membership) -> None:
        if not self._captured or self._balances:
            return call.send(members)
        self._native.skip_silent_ranks(self._masks.flags.data_ptr())
        try:
            return call.send(members)
        finally:
            self._native.skip_silent_ranks(0)

    def _receive(self, call: Repeatable) -> None:
        with self._lock:
            if self._backend.capturing():
                call.receive(self._members)
                call.received(self._members)
                return
            if call.done or not any(half.call is call for half in self._log):
                raise ValueError("this hook has run already, or its call was lost to an error; call it once")
            self._append(_Half(call, False))
            # Every peer has sent this call, and so has had all that it received before.
            start = next(at for at, half in enumerate(self._log) if half.call is call)
            past = {half.call for half in self._log[:start] if not half.sends}
            self._log = [half for half in self._log if half.call not in past]
            self._next = len(self._log)

    def _serve_peers(self) -> None:
        """Runs in its own thread, as a peer may need this rank's last call while the program is busy."""
        # A graph could be replayed while the windows are being replaced.
        if self._closed.is_set() or self._native.captured() or not self._native.awaited():
            return
        # A new thread starts on the first GPU.
        device = torch.cuda.device(self._backend.device) if self._backend.on_gpu else contextlib.nullcontext()
        with self._lock, contextlib.suppress(Error), torch.inference_mode(), device:
            if not self._closed.is_set():
                self._join_if_awaited()

    @property
    def _native(self) -> Any:
        return self._backend.native

    def _note_skips(self) -> None:
        backend, masks = self._backend, self._masks
        if not self._captured or not self._members.in_group or backend.capturing():
            return
        if backend.on_gpu:
            torch.cuda.current_stream(backend.device).synchronize()
        skipped = set(self._native.skipped())
        if backend.rank in skipped:
            self._left_out(None)
        else:
            masks.set(masks.wanted | (skipped - self._skipped), masks.excluded)
            self._skipped = skipped
            self._tell_masks()

    def _note_before_unmasking(self) -> None:
        """A rank that made no call while it was masked learns here that it is out, and so asks to return."""
        backend, wanted, was_in_group = self._backend, set(self._masks.wanted), self._members.in_group
        self._note_skips()
        if self._members.in_group and not backend.capturing() and backend.rank in self._native.skipped():
            self._left_out(None)
        if was_in_group and not self._members.in_group:
            self._masks.set(wanted, self._masks.excluded)

    def _append(self, half: _Half) -> None:
        self._log.append(half)
        try:
            self._retry()
        except BaseException:
            # The caller may make it again, as after a bad argument.
            self._log = [each for each in self._log if each is not half]
            self._next = min(self._next, len(self._log))
            raise

    def _retry(self, action: Callable[[], Any] | None = None, once: bool = False) -> Any:
        """Catches up with the log and runs `action`, again after each failure, which excludes a rank."""
        while True:
            try:
                self._catch_up()
                return action and action()
            except PeerError as error:
                self._regrouped(error)
                action = None if once else action

    def _catch_up(self) -> None:
        members = self._members
        for call, sends in self._log[self._next :]:
            if self._members.in_group:
                self._native.step = min(
                    (half.call.index for half in self._log if not half.call.done), default=call.index + 1
                )
            self._send_half(call, members) if sends else call.receive(members)
            if sends and call.waits_for_experts:
                self._next += 1
                continue
            if self._members.in_group:
                count = self._native.call_count()  # It waits for the half.
                if sends:
                    self._offset = call.index + 1 - count
            call.sent() if sends else call.received(members)
            self._next += 1

    def _next_index(self) -> int:
        """Also notices a failed replay, and sets this rank's step for a regrouping."""
        if not self._members.in_group:
            if self._native.in_minority():
                self._native.synchronize()  # It raises.
            return 0
        native, unfinished = self._native, [half.call for half in self._log if not half.call.done]
        if any(call.waits_for_experts for call in unfinished):
            return max(half.call.index for half in self._log) + 1
        if native.captured():
            native.step = _IN_A_GRAPH
            torch.cuda.current_stream(self._backend.device).synchronize()
        index: int = self._offset + native.call_count()
        native.step = min((call.index for call in unfinished), default=index)
        return index

    def _join_if_awaited(self) -> None:
        def join() -> None:
            self._next_index()
            self._native.exclude([])
            self._regrouped(None)

        if self._members.in_group and self._native.awaited():
            self._retry(join, once=True)
            self._retry()

    def _apply_masks(self) -> None:
        native, rank, wanted = self._native, self._backend.rank, self._masks.wanted
        if self._members.in_group:
            self._next_index()
        self._applied = set(wanted)
        native.set_masked(sorted(wanted))
        if rank in wanted:
            native.exclude([rank])
        elif self._members.in_group:
            native.apply_masks()
        else:
            native.include([rank])
        self._regrouped(None)

    def _tell_masks(self) -> None:
        """A rank is let back in only by `_apply_masks`."""
        self._native.set_masked(sorted(self._masks.wanted | (self._masks.excluded & self._applied)))

    def _begin(self, members: Membership, step: int) -> None:
        self._members, self._next, self._skipped = members, 0, set()
        self._offset = step
        for half in self._log:
            half.call.begin_again()
        if self._captured and not self._backend.capturing():
            self._masks.write_flags(range(self._backend.ranks))

    def _regrouped(self, error: PeerError | None) -> None:
        backend, masks, native = self._backend, self._masks, self._native
        backend.read_properties()
        excluded = set(native.excluded())
        if backend.rank in excluded:
            self._left_out(error)
            return
        # An unmasking that has yet to be applied stays wanted.
        unmasked = (self._applied - masks.wanted) & excluded
        masks.set(set(native.masked()) - unmasked, excluded)
        self._applied = masks.wanted | unmasked
        self._tell_masks()
        step = native.step
        lost = step == _IN_A_GRAPH and not all(half.call.done for half in self._log)
        self._log = [half for half in self._log if half.call.index >= step != _IN_A_GRAPH]
        self._begin(Membership(backend), max(step, 0))
        if lost:
            raise Error(
                "a peer's graph replay failed while this rank made the same calls outside a graph, so they "
                "cannot be made again; the ranks have regrouped, so start the step again"
            ) from error

    def _left_out(self, error: PeerError | None) -> None:
        backend, masks, members = self._backend, self._masks, self._members
        if self._native.in_minority():
            assert error is not None
            self._log.clear()
            self._begin(Membership(backend, idle=True), 0)
            raise error
        if backend.rank in masks.wanted or members.idle:
            masks.set(masks.wanted | {backend.rank}, {backend.rank})
            members = Membership(backend, idle=True)
        else:
            # As a rank of DeepEP would, once it had waited for each of the others in vain.
            others = set(range(backend.ranks)) - {backend.rank}
            masks.set(others, others)
            if self._alone is None:
                options: dict[str, Any] = {
                    "timeout": self._exchange._timeout,
                    "window_bytes": backend.window_bytes(),
                }
                group = Group(0, 1, lambda mine: [mine])
                self._alone = Exchange(group, 1, 1, 1, 1, backend.device, grow=True, **options)
            members = Membership(backend, self._alone.backend)
        self._applied = set(masks.wanted)
        self._log = [half for half in self._log if not half.call.done]
        self._begin(members, 0)


def _watch(reference: weakref.ref[Recovery], closed: threading.Event) -> None:
    while not closed.wait(_WATCH_SECONDS) and (recovery := reference()) is not None:
        with contextlib.suppress(Error):
            recovery._serve_peers()
        del recovery
