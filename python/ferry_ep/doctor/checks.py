"""Runs the checks of one rank, step by step. If one fails, the steps that do not need it still run."""

import functools
from collections.abc import Callable
from typing import Any, Final

import torch

from .. import Exchange, _native
from .._group import Group
from ..bench import mps
from ..bench.options import Options, choose_device
from ..bench.processes import RankInfo, open_session
from ..bench.session import Session
from . import bandwidth, host_info, link, rings
from .store import PeerFailed, RankStore, StoreAddress

_CHECKED_TOKENS: Final = 64
Findings = dict[str, Any]
"""One rank's results, by the name of the step. Three more keys hold the error message of each step that
failed ("failures"), the steps that did not run ("skipped"), and the current step ("running")."""


def empty_findings() -> Findings:
    return {"failures": {}, "skipped": [], "running": "start-up"}


class RankChecks:
    def __init__(
        self, options: Options, info: RankInfo, address: StoreAddress, publish: Callable[[Findings], None]
    ) -> None:
        """`publish` is called with the findings before each step, so that a crash loses nothing."""
        self._options, self._info, self._address, self._publish = options, info, address, publish
        self._findings = empty_findings()
        self._store: RankStore | None = None
        self._session: Session
        self._group: Group
        self._exchange: Exchange
        self._locations: list[tuple[int, str]] = []  # Each rank's host and GPU.

    def run(self) -> None:
        with torch.no_grad():
            self._step("host", host_info.host)
            self._step("settings", host_info.settings)
            self._step("limits", host_info.limits)
            self._step("gpus", host_info.gpus)
            self._step("device", self._open_device)
            self._step("rendezvous", self._rendezvous)
            self._step("transports", self._find_transports)
            self._step("topology", self._map_nics, needs=("transports",))
            self._step("set-up", self._set_up, needs=("device", "rendezvous"))
            if "set-up" not in self._findings and self._store is not None:
                self._store.abort()
            self._step("round trip", self._round_trip, needs=("set-up",))
            self._step("rings", self._wrap_rings, needs=("round trip",))
            self._step("bandwidth", self._time_pairs, needs=("rings",))
            self._step("link", self._measure_link, needs=("bandwidth",))
            self._step("close", lambda: self._exchange.close(), needs=("set-up",))
        self._findings["running"] = None
        self._publish(self._findings)

    def _step(self, name: str, work: Callable[[], Any], needs: tuple[str, ...] = ()) -> None:
        findings = self._findings
        if any(needed not in findings for needed in needs):
            findings["skipped"].append(name)
            return
        findings["running"] = name
        self._publish(findings)
        try:
            findings[name] = work()
        except PeerFailed:
            findings["skipped"].append(name)
        except Exception as error:
            expected = isinstance(error, RuntimeError | ValueError)
            findings["failures"][name] = str(error) if expected else f"{type(error).__name__}: {error}"

    def _open_device(self) -> dict[str, Any]:
        choose_device(self._options.device)
        self._session = session = open_session(self._options, self._info)
        if not session.on_gpu:
            return {"index": -1, "pci": "", "mps": False}
        index = session.device.index
        return {"index": index, "pci": _native.gpus()[index]["pci"], "mps": mps.running()}

    def _location(self) -> tuple[int, str]:
        return _native.host_id(), self._findings.get("device", {}).get("pci", "")

    def _rendezvous(self) -> dict[str, Any]:
        self._store = self._address.connect()
        rank = self._info.rank
        self._group = Group(rank, self._options.ranks, functools.partial(self._store.all_gather, rank))
        self._locations = self._group.all_gather(self._location())
        return {"hosts": len({host for host, _ in self._locations})}

    def _find_transports(self) -> list[dict[str, Any]]:
        one_host = self._address.file is not None or self._findings.get("rendezvous", {}).get("hosts") == 1
        return _native.transports(one_host, self._findings.get("device", {}).get("index", -1))

    def _map_nics(self) -> dict[str, Any]:
        # If the rendezvous failed, the rank is mapped as if it had the host to itself.
        locations = dict(enumerate(self._locations)) or {self._info.rank: self._location()}
        local = [rank for rank, (host, _) in locations.items() if host == _native.host_id()]
        gpus, local_rank = [locations[rank][1] for rank in local], local.index(self._info.rank)
        return {
            "why_unknown": _native.why_topology_unknown(),
            "rdma_devices": _native.rdma_devices(),
            "rails": {
                transport["name"]: host_info.rails(transport, gpus, local_rank)
                for transport in self._findings["transports"]
                if transport["nics"]
            },
        }

    def _set_up(self) -> dict[str, Any]:
        self._exchange = exchange = self._session.exchange(None, group=self._group)
        return {
            "nodes": list(exchange.nodes),
            "network": exchange.backend.info.network,
            "window_bytes": exchange.window_bytes,
        }

    def _round_trip(self) -> dict[str, bool]:
        return self._session.verifier(_CHECKED_TOKENS).round_trip(self._exchange)[2]

    def _wrap_rings(self) -> list[int]:
        """Returns the ranks whose paths gave wrong rows."""
        check = rings.RingCheck(self._session, self._exchange)
        wrong = set(check.small_batches())
        for target in check.targets:
            self._findings["running"] = f"rings to rank {target}"
            self._publish(self._findings)
            if not check.large_batch(target):
                wrong.add(target)
        return sorted(wrong)

    def _measure_link(self) -> list[dict[str, Any]]:
        return link.measure(self._exchange, self._group, self._locations)

    def _time_pairs(self) -> None:
        """Stores each pair's result at once, so that a later failure does not lose it."""
        timer = bandwidth.PairTimer(self._session, self._exchange)
        pairs = self._findings.setdefault("pairs", [])
        for source, target in bandwidth.choose_pairs(self._exchange.nodes):
            self._findings["running"] = f"bandwidth from rank {source} to rank {target}"
            self._publish(self._findings)
            if result := timer.run(source, target):
                pairs.append(result)
