"""Hooks around a worker's steps and its warm-up."""

import contextlib
from collections.abc import Callable
from typing import Any

from vllm.distributed import parallel_state
from vllm.distributed.elastic_ep.elastic_execute import ElasticEPScalingExecutor

from . import _results, _seams
from ._manager import FerryAll2AllManager


def current_manager() -> FerryAll2AllManager | None:
    """Elastic EP replaces it. A dense model has no such group."""
    communicator = getattr(parallel_state._EP, "device_communicator", None)
    manager = getattr(communicator, "all2all_manager", None)
    return manager if isinstance(manager, FerryAll2AllManager) else None


def install() -> None:
    _results.install(current_manager)
    # After a change of size it compiles the model again, before the worker's own warm-up.
    _seams.wrap(ElasticEPScalingExecutor, "warm_and_capture", _warm_up)


def install_in(worker: Any) -> None:
    for name in ("determine_available_memory", "compile_or_warm_up_model"):
        _seams.wrap(worker, name, _warm_up)


def _warm_up(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    manager = current_manager()
    with contextlib.nullcontext() if manager is None else manager.warming_up():
        return run(*args, **kwargs)
