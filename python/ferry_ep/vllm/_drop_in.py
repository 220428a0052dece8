"""Checks the results of vLLM's own DeepEP back ends, which count on a failure to end the process."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from . import _seams

logger = logging.getLogger("vllm.ferry")


@functools.cache
def install() -> None:
    with _seams.VLLM.tolerated(logger):
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        _seams.wrap(WorkerWrapperBase, "init_device", _start_worker)


def _start_worker(init_device: Callable[..., None], wrapper: Any) -> None:
    with _seams.VLLM.tolerated(logger):
        parallel = wrapper.worker.parallel_config
        # With fault tolerance, vLLM asks for the buffer's masks in each step.
        if parallel.all2all_backend.startswith("deepep") and not parallel.enable_fault_tolerance:
            from . import _results

            failures = _results.DropInFailures(wrapper.worker)
            _results.install(lambda: failures)
    init_device(wrapper)
