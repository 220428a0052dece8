"""Makes SGLang choose Ferry. It allows features by the back end's name, so Ferry borrows "deepep"."""

import logging
import pkgutil
from typing import Any

from . import _seams
from ._seams import DEEPEP

logger = logging.getLogger(__name__)


def install() -> None:
    """Registers the hooks, which SGLang applies once all its plugins have run."""
    _seams.SGLANG.warn_if_untested(logger)
    logger.info("Using Ferry for the back end deepep")
    with _seams.SGLANG.checked():
        from sglang.srt.plugins.hook_registry import HookType

        from . import _results
        from ._capacity import keep_batch_sizes
        from ._connection import report_faults
        from ._dispatcher import FerryDispatcher
        from ._prefill import PrefillConfig

        _seams.check(FerryDispatcher)
        hooks = [
            (f"{DEEPEP}.DeepEPDispatcher", FerryDispatcher, HookType.REPLACE),
            (f"{DEEPEP}.DeepEPConfig", PrefillConfig, HookType.REPLACE),
            # Graph runners clean DeepEP's buffer between its modes, and there is none.
            (f"{DEEPEP}.DeepEPBuffer.clean_buffer", lambda cls: None, HookType.REPLACE),
            (
                "sglang.srt.batch_overlap.operations.execute_overlapped_operations",
                keep_batch_sizes,
                HookType.AROUND,
            ),
            (
                "sglang.srt.elastic_ep.elastic_ep.ElasticEPStateManager.poll_faults",
                lambda cls: report_faults(),
                HookType.BEFORE,
            ),
            (
                "sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher",
                _warn_if_unused,
                HookType.BEFORE,
            ),
        ]
        _seams.check_pipeline()
        _register([*hooks, *_results.hooks()])


def install_for_drop_in() -> None:
    """SGLang's own dispatchers count on a failure to end the process."""
    with _seams.SGLANG.tolerated(logger):
        from . import _results

        _seams.check_pipeline()
        _register(_results.hooks())


def _register(hooks: list[Any]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry

    # SGLang would only log a target that is missing, and apply the other hooks.
    for target, _, _ in hooks:
        pkgutil.resolve_name(target)
    for hook in hooks:
        HookRegistry.register(*hook)


def _warn_if_unused(*args: Any, **kwargs: Any) -> None:
    from sglang.srt.runtime_context import get_exec

    if (name := get_exec().moe.moe_a2a_backend) != "deepep":
        logger.warning_once(  # type: ignore[attr-defined]  # SGLang gives every logger this method.
            f"FERRY_SGLANG is on, but has no effect: --moe-a2a-backend is {name}; pass deepep."
        )
