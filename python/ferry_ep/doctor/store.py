"""The key-value store through which the ranks of `ferry doctor` communicate.

They use no process group. It could itself be what is broken, and after one rank's failure it would leave the
others in different collectives. Here every wait is bounded, and its error names the missing ranks.
"""

import contextlib
import datetime
import os
import pickle
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from .. import Error
from .formatting import format_ranks

MAX_POLL_SECONDS: Final = 0.2
_ABORTED: Final = "aborted"


class PeerFailed(Exception):
    """Another rank has failed, and its own findings say why."""


@dataclass(frozen=True)
class StoreAddress:
    """Where the store is: a file on this host, or torchrun's store if `file` is None."""

    file: str | None
    ranks: int
    timeout: float

    def connect(self, may_serve: bool = False) -> "RankStore":
        store: Store
        if self.file is not None:
            store = FileStore(self.file, -1)
        else:
            store = TCPStore(
                os.environ["MASTER_ADDR"],
                int(os.environ["MASTER_PORT"]),
                is_master=may_serve and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
                timeout=datetime.timedelta(seconds=self.timeout),
                wait_for_workers=False,
            )
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return RankStore(PrefixStore(f"ferry-doctor/{attempt}", store), self.ranks, self.timeout)


class RankStore:
    """A connection to the store, which holds one value for each topic and rank."""

    def __init__(self, store: Store, ranks: int, timeout: float) -> None:
        self._store, self.ranks, self.timeout = store, ranks, timeout
        self._gathers = 0

    def put(self, topic: str, rank: int, value: Any) -> None:
        # Torch's type stub allows only text, but the store takes bytes too.
        data: Any = pickle.dumps(value)
        self._store.set(f"{topic}/{rank}", data)

    def collect(
        self, topic: str, ranks: Iterable[int], seconds: float, abortable: bool = False
    ) -> dict[int, Any]:
        """Waits for these ranks' values. After `seconds` or an abort, it returns those that are there."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        start = time.monotonic()
        while not self._store.check(list(keys.values())):
            waited = time.monotonic() - start
            if waited > seconds or (abortable and self._store.check([_ABORTED])):
                keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
                break
            time.sleep(min(0.001 + waited / 10, MAX_POLL_SECONDS))
        values = self._store.multi_get(list(keys.values())) if keys else []
        return dict(zip(keys, map(pickle.loads, values), strict=True))

    def abort(self) -> None:
        """Tells all ranks that one of them will join no more all-gathers."""
        with contextlib.suppress(RuntimeError):  # The store may be what has failed.
            self._store.set(_ABORTED, "")

    def all_gather(self, rank: int, mine: Any) -> list[Any]:
        self._gathers += 1
        topic = f"gather/{self._gathers}"
        self.put(topic, rank, mine)
        values = self.collect(topic, range(self.ranks), self.timeout, abortable=True)
        if missing := [peer for peer in range(self.ranks) if peer not in values]:
            if self._store.check([_ABORTED]):
                raise PeerFailed
            raise Error(
                f"{format_ranks(missing)} did not answer within {self.timeout:g} s; "
                "start `ferry doctor` on every host, or raise --timeout"
            )
        return list(values.values())
