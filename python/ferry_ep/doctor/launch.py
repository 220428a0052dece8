"""Runs each rank in a process of its own, also under torchrun, so that a crash or a hang in a driver or a
plugin ends up in the report."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Final

from ..bench import processes
from ..bench.options import Options, under_torchrun
from ..bench.processes import Place
from . import diagnosis, report
from .examination import Examination, Notes, blank_notes
from .meeting import LONGEST_NAP, Meeting, Venue

_FAREWELL_SECONDS: Final = 5
_LOOK: Final = "read its standard error with FERRY_LOG=debug, and dmesg for a driver's faults"


def launch(options: Options) -> int:
    """Returns the exit status."""
    if under_torchrun():
        return _join(options, processes.place_under_torchrun(options))
    with processes.prepared_host(options) as (store, environment):
        venue = Venue(store, options.ranks, options.timeout)
        places = processes.places_on_this_host(options)
        notes = _examine(options, places, venue, venue.connect(), environment)
    return _conclude(options, notes)


def _patience(options: Options) -> float:
    """For a step. A wait across nodes lasts up to 1.5 timeouts, and a driver can take long to load."""
    return 3 * options.timeout + 30


def _join(options: Options, place: Place) -> int:
    venue, meeting, status = Venue(None, options.ranks, options.timeout), None, None
    # The rank's own attempt puts the error in its notes.
    with contextlib.suppress(RuntimeError, KeyError, ValueError):
        meeting = venue.connect(may_serve=place.rank == 0)
        meeting.post("present", place.rank, None)
    notes = _examine(options, [place], venue, meeting, {})

    if meeting is not None:
        with contextlib.suppress(RuntimeError):
            meeting.post("notes", place.rank, notes[place.rank])
            # The others have had their timeout, in the meeting.
            present = list(meeting.collect("present", range(options.ranks), 0))
            if place.rank == 0:
                status = _conclude(options, meeting.collect("notes", present, _patience(options)))
                meeting.post("status", 0, status)
            elif 0 in present:
                status = meeting.collect("status", [0], 2 * _patience(options)).get(0)
            # When one process fails, torchrun ends the others, and the store with them.
            meeting.post("farewell", place.rank, None)
            meeting.collect("farewell", present, _FAREWELL_SECONDS)
            time.sleep(LONGEST_NAP)
    return _conclude(options, notes) if status is None else status


def _conclude(options: Options, notes: dict[int, Notes]) -> int:
    result = diagnosis.diagnose(options, notes)
    print(json.dumps(result) if options.json else report.text(result), flush=True)
    return 0 if result["ok"] else 1


def _child(options: Options, place: Place, venue: Venue, pipe: Connection) -> None:
    # Libraries print to standard output, which is for the report alone.
    os.dup2(2, 1)
    with contextlib.suppress(KeyboardInterrupt):
        Examination(options, place, venue, pipe.send).run()


@dataclass
class Patient:
    rank: int
    process: BaseProcess
    pipe: Connection
    notes: Notes = field(default_factory=blank_notes)
    heard_at: float = field(default_factory=time.monotonic)


def _examine(
    options: Options, places: list[Place], venue: Venue, meeting: Meeting | None, environment: dict[str, str]
) -> dict[int, Notes]:
    def on_loss() -> None:
        if meeting is not None:
            with contextlib.suppress(RuntimeError):
                meeting.give_up()

    if places[0].rank == 0:
        print(f"Examining {options.ranks} ranks on {options.device}.", file=sys.stderr, flush=True)
    patients = []
    for place in places:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            process = processes.start(_child, environment, options, place, venue, theirs)
        patients.append(Patient(place.rank, process, ours))
    watch(patients, _patience(options), on_loss)
    return {patient.rank: patient.notes for patient in patients}


def watch(patients: list[Patient], patience: float, on_loss: Callable[[], None]) -> None:
    """Takes each process's notes until it ends, and ends one that is silent for `patience` seconds."""
    waiting = list(patients)
    try:
        while waiting:
            ready = multiprocessing.connection.wait([each.pipe for each in waiting], min(patience, 1))
            for patient in list(waiting):
                if patient.pipe in ready:
                    with contextlib.suppress(EOFError, OSError):
                        patient.notes, patient.heard_at = patient.pipe.recv(), time.monotonic()
                        continue
                    patient.process.join(_FAREWELL_SECONDS)
                elif time.monotonic() - patient.heard_at < patience:
                    continue
                waiting.remove(patient)
                if (step := patient.notes["running"]) is not None:
                    patient.notes["failures"][step] = _cause_of_loss(patient.process.exitcode, patience)
                    on_loss()
                patient.process.kill()
    finally:
        for patient in waiting:
            patient.process.kill()


def _cause_of_loss(exit_code: int | None, patience: float) -> str:
    if exit_code is None:
        return f"the process made no progress for {patience:g} s, and was ended; {_LOOK}"
    if exit_code == -signal.SIGKILL:
        return "the process was killed; if memory ran out, lower --megabytes or --ranks"
    if exit_code < 0:
        return f"the process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}); {_LOOK}"
    return f"the process exited with status {exit_code}; {_LOOK}"
