"""How the doctor's ranks talk: through a key-value store alone.

A process group could itself be what is broken, and after one rank's failure it would leave the others in
different collectives. Here every wait is bounded, and names the ranks that it missed.
"""

import datetime
import os
import pickle
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from .. import Error
from .wording import name_ranks

LONGEST_NAP: Final = 0.2
_GONE: Final = "gone"


class Interrupted(Exception):
    """Another rank has failed, and its own notes say why."""


@dataclass(frozen=True)
class Venue:
    """A file on this host, or else the store of torchrun."""

    file: str | None
    ranks: int
    timeout: float

    def connect(self, may_serve: bool = False) -> "Meeting":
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
        return Meeting(PrefixStore(f"ferry-doctor/{attempt}", store), self.ranks, self.timeout)


class Meeting:
    def __init__(self, store: Store, ranks: int, timeout: float) -> None:
        self._store, self.ranks, self.timeout = store, ranks, timeout

    def post(self, topic: str, rank: int, value: Any) -> None:
        # The stub takes only text, and the store takes bytes too.
        data: Any = pickle.dumps(value)
        self._store.set(f"{topic}/{rank}", data)

    def collect(
        self, topic: str, ranks: Iterable[int], seconds: float, hopeless: Callable[[], bool] = lambda: False
    ) -> dict[int, Any]:
        """What these ranks have posted, once all have, or the time is up, or the wait is `hopeless`."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        start = time.monotonic()
        while not self._store.check(list(keys.values())):
            waited = time.monotonic() - start
            if waited > seconds or hopeless():
                keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
                break
            time.sleep(min(0.001 + waited / 10, LONGEST_NAP))
        values = self._store.multi_get(list(keys.values())) if keys else []
        return dict(zip(keys, map(pickle.loads, values), strict=True))

    def give_up(self) -> None:
        """Says that some rank will join no more all-gathers."""
        self._store.set(_GONE, "")

    def someone_gave_up(self) -> bool:
        return self._store.check([_GONE])


class Communicator:
    """What `Exchange` needs of an mpi4py communicator."""

    def __init__(self, meeting: Meeting, rank: int) -> None:
        self._meeting, self._rank, self._gathers = meeting, rank, 0

    def Get_rank(self) -> int:
        return self._rank

    def Get_size(self) -> int:
        return self._meeting.ranks

    def allgather(self, mine: Any) -> list[Any]:
        meeting, everyone = self._meeting, range(self._meeting.ranks)
        self._gathers += 1
        topic = f"gather/{self._gathers}"
        meeting.post(topic, self._rank, mine)
        posted = meeting.collect(topic, everyone, meeting.timeout, meeting.someone_gave_up)
        if missing := [rank for rank in everyone if rank not in posted]:
            if meeting.someone_gave_up():
                raise Interrupted
            raise Error(
                f"{name_ranks(missing)} did not answer within {meeting.timeout:g} s; "
                "start `ferry doctor` on every host, or raise --timeout"
            )
        return list(posted.values())
