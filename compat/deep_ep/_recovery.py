"""How the low-latency calls of `enable_shrink` carry on without a rank, and lose nothing but its experts.

A failure ends the calls in flight on all ranks, and the survivors regroup. They may be in different calls, so
each keeps a log of its last few. All then go through their logs again from the earliest call that any of them
has not finished. The host waits for each half, to learn of a failure before the caller reads a result.

A change of masks is applied in the same way: the rank that made it regroups, and the others join it.

In a graph no host can step in, so the kernels skip a silent rank. The next call outside a graph regroups.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

import torch

from ferry_ep import Error, PeerError
from ferry_ep._calls import Calls

from . import _arguments
from ._link import Link
from ._masks import Masks
from ._repeatable import Membership, Repeatable

_IN_A_GRAPH: Final = -1  # As a rank's step: a replay failed, and its calls cannot be made again.
_WATCH_SECONDS: Final = 0.1


class _Half(NamedTuple):
    call: Repeatable
    sends: bool


class Recovery:
    def __init__(self, link: Link) -> None:
        self._link, self.masks = link, Masks(link)
        self._members = Membership(link, link.first)
        self._log: list[_Half] = []
        self._next = 0  # In the log: the first half that is still to be made in this membership.
        self._offset = 0  # From the exchange's epochs, which start again when it regroups, to calls' indices.
        self._applied: set[int] = set()  # The masks that were wanted at the last regrouping.
        self._captured = False
        self._skipped: set[int] = set()  # By graphs, since the last regrouping.
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._tell_masks()
        threading.Thread(target=_watch, args=(weakref.ref(self), self._closed), daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            with contextlib.suppress(Error):
                self._join_if_awaited()
        self._log.clear()

    def update_mask(self, rank: Any, masked: bool) -> None:
        with self._lock:
            self._note_skips()
            self.masks.update(rank, masked)
            self._applied |= self.masks.excluded & {int(rank)}  # So that the next call asks for it again.
            self._tell_masks()

    def clean_masks(self) -> None:
        with self._lock:
            self._note_skips()
            self.masks.set((), self.masks.excluded)
            self._applied |= self.masks.excluded
            self._tell_masks()

    def query_masks(self, status: Any) -> None:
        link = self._link
        _arguments.typed("mask_status", status, link.device, (link.ranks,), "[ranks]", torch.int32)
        with self._lock:
            if not link.capturing():
                self._persist(self._next_index)
                self._note_skips()
                self._join_if_awaited()
            status.copy_(self.masks.flags)

    def prepare(self, calls: Calls | None = None) -> None:
        """Before a call that needs no handle. `calls` is the exchange that its shape needs."""
        with self._lock:
            if calls is not None and calls is not self._members.calls:
                self._begin(Membership(self._link, calls), 0)
                self._log.clear()
                self._tell_masks()
            self._note_skips()
            # With no call open, no survivor can need one that a returning rank has not seen.
            wanted = self.masks.wanted
            excluded = self.masks.excluded
            changed = (
                self._skipped or wanted - self._applied - excluded or (self._applied - wanted) & excluded
            )
            if changed and not self._link.capturing() and all(half.call.done for half in self._log):
                self._persist(self._apply_masks, once=True)

    def send(self, call: Repeatable) -> None:
        with self._lock:
            if self._link.capturing():
                with self._skipping():
                    call.send(self._members)
                return
            call.index = self._persist(self._next_index)
            self._append(_Half(call, True))

    def receive(self, call: Repeatable) -> None:
        with self._lock:
            if self._link.capturing():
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

    def help_peers(self) -> None:
        """In the watching thread: a peer may need this rank's last call while its program is elsewhere."""
        # A graph could be replayed while the windows are being replaced.
        if self._closed.is_set() or self._native.captured() or not self._native.awaited():
            return
        with self._lock, contextlib.suppress(Error), torch.inference_mode(), self._link.as_current():
            if not self._closed.is_set():
                self._join_if_awaited()

    @property
    def _native(self) -> Any:
        return self._members.calls.native

    @contextlib.contextmanager
    def _skipping(self) -> Iterator[None]:
        self._captured = True
        self._native.skip_silent_ranks(self.masks.flags.data_ptr())
        try:
            yield
        finally:
            self._native.skip_silent_ranks(0)

    def _note_skips(self) -> None:
        link, masks = self._link, self.masks
        if not self._captured or not self._in_group() or link.capturing():
            return
        if link.device.type == "cuda":
            torch.cuda.current_stream(link.device).synchronize()
        skipped = set(self._native.skipped())
        if link.rank in skipped:
            self._left_out(None)
        else:
            masks.set(masks.wanted | (skipped - self._skipped), masks.excluded)
            self._skipped = skipped
            self._tell_masks()

    def _in_group(self) -> bool:
        return self._members.alone is None and not self._members.idle

    def _append(self, half: _Half) -> None:
        self._log.append(half)
        try:
            self._persist(lambda: 0)
        except BaseException:
            # The caller may make it again, as after a bad argument.
            self._log = [each for each in self._log if each is not half]
            self._next = min(self._next, len(self._log))
            raise

    def _persist(self, action: Callable[[], int], once: bool = False) -> int:
        """Catches up with the log and runs `action`, again after each failure, which excludes a rank."""
        while True:
            try:
                self._catch_up()
                return action()
            except PeerError as error:
                self._regrouped(error)
                if once:
                    action = lambda: 0  # noqa: E731

    def _catch_up(self) -> None:
        members = self._members
        for call, sends in self._log[self._next :]:
            if self._in_group():
                self._native.step = min(
                    (half.call.index for half in self._log if not half.call.done), default=call.index + 1
                )
            call.send(members) if sends else call.receive(members)
            if sends and call.waits_for_experts:
                self._next += 1
                continue
            if self._in_group():
                epoch = self._native.next_epoch()
                if sends:
                    self._offset = call.index + 1 - epoch
            call.sent() if sends else call.received(members)
            self._next += 1

    def _next_index(self) -> int:
        """Also notices a failed replay, and sets this rank's step for a regrouping."""
        if not self._in_group():
            if self._native.in_minority():
                self._native.synchronize()  # It raises.
            return 0
        native, unfinished = self._native, [half.call for half in self._log if not half.call.done]
        if any(call.waits_for_experts for call in unfinished):
            return max(half.call.index for half in self._log) + 1
        if native.captured():
            native.step = _IN_A_GRAPH
            torch.cuda.current_stream(self._link.device).synchronize()
        index: int = self._offset + native.next_epoch()
        native.step = min((call.index for call in unfinished), default=index)
        return index

    def _join_if_awaited(self) -> None:
        def join() -> int:
            self._next_index()
            self._native.exclude([])
            self._regrouped(None)
            return 0

        if self._in_group() and self._native.awaited():
            self._persist(join, once=True)
            self._persist(lambda: 0)

    def _apply_masks(self) -> int:
        native, rank, wanted = self._native, self._link.rank, self.masks.wanted
        if self._in_group():
            self._next_index()
        self._applied = set(wanted)
        native.set_masked(sorted(wanted))
        if rank in wanted:
            native.exclude([rank])
        elif self._in_group():
            native.apply_masks()
        else:
            native.include([rank])
        self._regrouped(None)
        return 0

    def _tell_masks(self) -> None:
        """A rank is let back in only by `_apply_masks`."""
        self._native.set_masked(sorted(self.masks.wanted | (self.masks.excluded & self._applied)))

    def _begin(self, members: Membership, step: int) -> None:
        self._members, self._next, self._skipped = members, 0, set()
        self._offset = step - 1
        if self._captured and not self._link.capturing():
            self.masks.write_flags(range(self._link.ranks))

    def _regrouped(self, error: PeerError | None) -> None:
        link, calls, masks, native = self._link, self._members.calls, self.masks, self._native
        excluded = set(native.excluded())
        if link.rank in excluded:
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
        self._begin(Membership(link, calls), max(step, 0))
        if lost:
            raise Error(
                "a peer's graph replay failed while this rank made the same calls outside a graph, so they "
                "cannot be made again; the ranks have regrouped, so start the step again"
            ) from error

    def _left_out(self, error: PeerError | None) -> None:
        link, masks, members = self._link, self.masks, self._members
        if self._native.in_minority():
            assert error is not None
            self._log.clear()
            self._begin(Membership(link, members.calls, idle=True), 0)
            raise error
        if link.rank in masks.wanted or members.idle:
            masks.set(masks.wanted | {link.rank}, {link.rank})
            members = Membership(link, members.calls, idle=True)
        else:
            # As upstream's rank would, once it had waited for each of the others in vain.
            others = set(range(link.ranks)) - {link.rank}
            masks.set(others, others)
            members = Membership(link, members.calls, members.alone or link.alone())
        self._applied = set(masks.wanted)
        self._log = [half for half in self._log if not half.call.done]
        self._begin(members, 0)


def _watch(reference: weakref.ref[Recovery], closed: threading.Event) -> None:
    while not closed.wait(_WATCH_SECONDS) and (recovery := reference()) is not None:
        with contextlib.suppress(Error):
            recovery.help_peers()
        del recovery
