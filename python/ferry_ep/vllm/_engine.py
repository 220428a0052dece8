"""Makes vLLM choose Ferry. It runs in the API server too, so it imports nothing of the model's layers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from . import _seams
from ._seams import ENGINE_NAME, LAYER_NAME

with _seams.VLLM.checked():
    from vllm import envs
    from vllm.config import ParallelConfig, get_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.logger import init_logger

logger = init_logger("vllm.ferry")  # vLLM shows only the loggers below its own.


@functools.cache
def install() -> None:
    _seams.VLLM.warn_if_untested(logger)
    with _seams.VLLM.checked():
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        # This puts it in the key of vLLM's compile cache, and among what Ray passes on to workers.
        envs.environment_variables["FERRY_VLLM"] = lambda: "1"
        _seams.wrap(EngineArgs, "create_engine_config", _choose_ferry)
        # For the borrowed name, vLLM would cut batches to 256 tokens.
        _seams.replace(ParallelConfig, "use_batched_dp_moe", property(lambda config: False))
        _seams.wrap(WorkerWrapperBase, "init_device", _start_worker)


def _choose_ferry(create: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    if arguments.enable_expert_parallel:
        if arguments.all2all_backend not in ("auto", ENGINE_NAME):
            logger.warning("FERRY_VLLM is on, so Ferry takes the place of %s.", arguments.all2all_backend)
        arguments.all2all_backend = ENGINE_NAME
        if arguments.enable_elastic_ep:
            _capture_again_after_scaling()
    config = _explaining_names(create, arguments, *args, **kwargs)
    if not (arguments.enable_expert_parallel and config.parallel_config.use_all2all):
        logger.warning(
            "FERRY_VLLM is on, but has no effect: vLLM needs an all-to-all only with "
            "--enable-expert-parallel and a --data-parallel-size above 1."
        )
    return config


def _capture_again_after_scaling() -> None:
    """The layers take a new exchange on vLLM's new group, which the borrowed name would not need.

    The API server must know too. It then lets running requests end first, as the warm-up needs their room.
    """
    with _seams.VLLM.checked():
        from vllm.distributed.elastic_ep import elastic_execute

        _seams.replace(elastic_execute, "can_reuse_fused_moe_kernel", lambda config: False)


def _explaining_names(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """vLLM refuses a feature by the name of a back end or of its layout, which the user has never typed."""
    try:
        return run(*args, **kwargs)
    except Exception as error:
        for name in (ENGINE_NAME, LAYER_NAME, "padded_standard"):
            if name in str(error):
                raise ValueError(
                    f"FERRY_VLLM is on, so {name} stands for Ferry in the following. Change what it refuses, "
                    f"or unset FERRY_VLLM. {error}"
                ) from error
        raise


def _start_worker(init_device: Callable[..., None], wrapper: Any) -> None:
    """Runs before a worker makes any communicator or layer."""
    with _seams.VLLM.checked():
        from . import _scratch, _steps

        _install_in_worker()
        parallel = wrapper.worker.parallel_config
        if parallel.enable_expert_parallel and parallel.use_all2all:
            _scratch.install()
        _steps.install_in(wrapper.worker)
        _seams.wrap(wrapper.worker, "load_model", _explaining_names)
    init_device(wrapper)


@functools.cache
def _install_in_worker() -> None:
    from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.sentinel.gpu_worker_sentinel import WorkerSentinel

    from . import _steps
    from ._manager import FerryAll2AllManager
    from ._prepare_finalize import FerryPrepareAndFinalize, allow_unpadded_experts

    def add_manager(construct: Callable[..., None], communicator: Any, **arguments: Any) -> None:
        ours = (
            arguments.get("use_all2all", False)
            and get_current_vllm_config().parallel_config.all2all_backend == ENGINE_NAME
        )
        construct(communicator, **(arguments | {"use_all2all": False} if ours else arguments))
        if ours:
            communicator.use_all2all = True
            communicator.all2all_manager = FerryAll2AllManager(
                communicator.cpu_group, arguments.get("tcp_store_group"), communicator.device
            )
            logger.info_once("Using Ferry for the all-to-all, under the name %s.", ENGINE_NAME)

    def rename_for_layer(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        config = make(*args, **kwargs)
        if config.all2all_backend != ENGINE_NAME:
            return config
        return dataclasses.replace(config, all2all_backend=LAYER_NAME)

    def regroup_after(retry: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # vLLM names the dead ranks one by one, and does not say when it has named the last.
        retry(*args, **kwargs)
        if manager := _steps.current_manager():
            manager.regroup()

    _seams.wrap(
        resolve_obj_by_qualname(current_platform.get_device_communicator_cls()), "__init__", add_manager
    )
    _seams.wrap(FusedMoEParallelConfig, "make", rename_for_layer)
    _seams.wrap(modular_kernel.FusedMoEExperts, "is_supported_config", allow_unpadded_experts)
    _seams.wrap(WorkerSentinel, "retry", regroup_after)
    _steps.install()
    _capture_again_after_scaling()
    # vLLM defines this name only if DeepEP is installed, so see instead that it still reads it.
    if "DeepEPV2PrepareAndFinalize" not in all2all_utils.maybe_make_prepare_finalize.__code__.co_names:
        raise _seams.VLLM.moved("maybe_make_prepare_finalize does not make a DeepEPV2PrepareAndFinalize")
    all2all_utils.DeepEPV2PrepareAndFinalize = FerryPrepareAndFinalize
