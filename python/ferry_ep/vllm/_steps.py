"""Hooks around a worker's steps, which keep the results of a failed one from reaching a client.

vLLM itself asks for faults only on the last stage of a data-parallel pipeline, and only when it samples.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from vllm.distributed import parallel_state, pp_transport
from vllm.v1.worker.gpu import async_utils

from . import _seams
from ._manager import FerryAll2AllManager


def current_manager() -> FerryAll2AllManager | None:
    """Elastic EP replaces it. A dense model has no such group."""
    communicator = getattr(parallel_state._EP, "device_communicator", None)
    manager = getattr(communicator, "all2all_manager", None)
    return manager if isinstance(manager, FerryAll2AllManager) else None


def install() -> None:
    for output in (async_utils.AsyncOutput, async_utils.AsyncPoolingOutput):
        _seams.wrap(output, "get_output", _checked_output)
    _seams.wrap(pp_transport, "create_pp_transport", _marking_transport)


def install_in(worker: Any) -> None:
    for name in ("determine_available_memory", "compile_or_warm_up_model"):
        _seams.wrap(worker, name, _warm_up)


def _warm_up(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    manager = current_manager()
    with contextlib.nullcontext() if manager is None else manager.warming_up():
        return run(*args, **kwargs)


def _checked_output(get_output: Callable[[Any], Any], output: Any) -> Any:
    result = get_output(output)  # It has waited for the step.
    if manager := current_manager():
        manager.raise_failure()
    return result


def _marking_transport(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    transport = create(*args, **kwargs)
    if transport is not None:
        with _seams.VLLM.checked():
            _seams.wrap(transport, "send", _mark_and_send)
            _seams.wrap(transport, "recv", _receive_and_take_mark)
    return transport


def _mark_and_send(send: Callable[..., None], tensors: Any, group: Any) -> None:
    if manager := current_manager():
        manager.earlier_stages.mark(tensors, manager.query_fault())
    send(tensors, group)


def _receive_and_take_mark(receive: Callable[..., Any], group: Any) -> Any:
    received = receive(group)
    if manager := current_manager():
        manager.earlier_stages.take_mark(received.tensors)
    return received
