"""One rank's steps. A step that fails is noted, and those that do not need it still run."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .. import Exchange, _native
from ..bench import mps
from ..bench.options import Options, choose_device
from ..bench.processes import Place, open_session
from ..bench.session import Session
from . import survey, trial
from .meeting import Communicator, Interrupted, Meeting, Venue

Notes = dict[str, Any]
"""A step's result under its name. Also "failures" by step, the "skipped" steps, and the one "running"."""


def blank_notes() -> Notes:
    return {"failures": {}, "skipped": [], "running": "start-up"}


class Examination:
    def __init__(self, options: Options, place: Place, venue: Venue, tell: Callable[[Notes], None]) -> None:
        """`tell` hears the notes before each step, so that a crash loses nothing."""
        self._options, self._place, self._venue, self._tell = options, place, venue, tell
        self._notes = blank_notes()
        self._meeting: Meeting | None = None
        self._session: Session
        self._group: Communicator
        self._exchange: Exchange
        self._seats: list[tuple[int, str]] = []  # Each rank's host and GPU.

    def run(self) -> None:
        with torch.no_grad():
            self._step("host", survey.host)
            self._step("settings", survey.settings)
            self._step("limits", survey.limits)
            self._step("gpus", survey.gpus)
            self._step("device", self._take_device)
            self._step("meeting", self._meet)
            self._step("transports", self._find_transports)
            self._step("topology", self._map_nics, needs=("transports", "settings"))
            self._step("set-up", self._set_up, needs=("device", "meeting"))
            if "set-up" not in self._notes and self._meeting is not None:
                with contextlib.suppress(RuntimeError):
                    self._meeting.give_up()
            self._step(
                "round trip", lambda: trial.round_trip(self._session, self._exchange), needs=("set-up",)
            )
            self._step("bandwidth", self._time_pairs, needs=("round trip",))
            self._step("close", lambda: self._exchange.close(), needs=("set-up",))
        self._notes["running"] = None
        self._tell(self._notes)

    def _step(self, name: str, work: Callable[[], Any], needs: tuple[str, ...] = ()) -> None:
        notes = self._notes
        if any(needed not in notes for needed in needs):
            notes["skipped"].append(name)
            return
        notes["running"] = name
        self._tell(notes)
        try:
            notes[name] = work()
        except Interrupted:
            notes["skipped"].append(name)
        except Exception as error:
            expected = isinstance(error, RuntimeError | ValueError)
            notes["failures"][name] = str(error) if expected else f"{type(error).__name__}: {error}"

    def _take_device(self) -> dict[str, Any]:
        choose_device(self._options.device)
        self._session = session = open_session(self._options, self._place)
        if not session.on_gpu:
            return {"index": -1, "pci": "", "mps": False}
        index = session.device.index
        return {"index": index, "pci": _native.gpus()[index]["pci"], "mps": mps.running()}

    def _seat(self) -> tuple[int, str]:
        return _native.host_id(), self._notes.get("device", {}).get("pci", "")

    def _meet(self) -> dict[str, Any]:
        self._meeting = self._venue.connect()
        self._group = Communicator(self._meeting, self._place.rank)
        self._seats = self._group.allgather(self._seat())
        return {"hosts": len({host for host, _ in self._seats})}

    def _find_transports(self) -> list[dict[str, Any]]:
        one_host = self._venue.file is not None or self._notes.get("meeting", {}).get("hosts") == 1
        return _native.transports(one_host, self._notes.get("device", {}).get("index", -1))

    def _map_nics(self) -> dict[str, Any]:
        # A rank that met nobody is mapped as if it had the host to itself.
        seats = dict(enumerate(self._seats)) or {self._place.rank: self._seat()}
        local = [rank for rank, (host, _) in seats.items() if host == _native.host_id()]
        gpus, local_rank = [seats[rank][1] for rank in local], local.index(self._place.rank)
        named = next(
            each["value"] for each in self._notes["settings"]["known"] if each["name"] == "FERRY_NICS"
        )
        return {
            "why_unknown": _native.why_topology_unknown(),
            "rdma_devices": _native.rdma_devices(),
            "rails": {
                transport["name"]: survey.rails(transport, gpus, local_rank, named)
                for transport in self._notes["transports"]
                if transport["nics"]
            },
        }

    def _set_up(self) -> dict[str, Any]:
        self._exchange = exchange = self._session.exchange(None, group=self._group)
        return {
            "nodes": list(exchange.nodes),
            "network": exchange._calls.native.network(),
            "window_bytes": exchange.window_bytes,
        }

    def _time_pairs(self) -> None:
        """Keeps its results apart, so that those before a failure survive it."""
        timer, pairs = trial.PairTimer(self._session, self._exchange), self._notes.setdefault("pairs", [])
        for source, target in trial.choose_pairs(self._exchange.nodes):
            self._notes["running"] = f"bandwidth from rank {source} to rank {target}"
            self._tell(self._notes)
            if result := timer.run(source, target):
                pairs.append(result)
