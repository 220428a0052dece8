"""A worker's all-to-all manager: it owns the exchanges, and serves vLLM's fault tolerance and checkpoints."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Final

import torch
import torch.distributed as dist
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase

import ferry_ep

from .._engines import PREFILL_TOKENS, default_timeout
from . import _seams
from ._calls import Calls
from ._pipeline import EarlierStages

_OPTIONS: Final = ("direct_bytes", "max_tokens", "num_sms")
_SHAPE: Final = {"num_experts", "hidden", "num_topk", "num_max_tokens_per_rank", "use_fp8_dispatch"}
_MICRO_BATCH_TOKENS: Final = 128
_MOST_TOKENS_IN_HALVES: Final = 1024  # See "Halves" in docs/python.md.
_DIRECT_TOKENS: Final = 256
_MOST_DIRECT_BYTES: Final = 64 << 20
_RESTART: Final = (
    "Look for the first error in the ranks' logs, and restart the server. --all2all-timeout-seconds sets the "
    "timeout, and with --enable-fault-tolerance a server can carry on without a dead rank"
)
_RECOVER: Final = (
    "Post retry to /v1/fault_tolerance/apply on each server, or scale_down if a rank is dead. "
    "--all2all-timeout-seconds sets the timeout"
)


def _options(additional_config: Any) -> dict[str, Any]:
    options = additional_config.get("ferry", {}) if isinstance(additional_config, dict) else {}
    if not isinstance(options, dict) or not options.keys() <= set(_OPTIONS):
        raise ValueError(
            f'"ferry" in --additional-config is {options!r}; pass an object with any of {", ".join(_OPTIONS)}'
        )
    return options


@_seams.overriding(
    "get_handle",
    "destroy",
    "set_num_sms",
    "max_sms_used",
    "query_fault",
    "query_active_mask",
    "clean_buffers",
    "update_mask",
    "checkpoint_prepare",
    "checkpoint_restore",
)
class FerryAll2AllManager(All2AllManagerBase):
    def __init__(self, cpu_group: Any, tcp_store_group: Any, device: torch.device) -> None:
        super().__init__(cpu_group, tcp_store_group)
        config = get_current_vllm_config()
        self._parallel, self._options = config.parallel_config, _options(config.additional_config)
        self._device = device
        # vLLM then calls `query_fault` in each step. Otherwise it would sample from a failed graph's NaN.
        self.support_fault_tolerance = True
        # The base class asks the active group, which is the old one while vLLM prepares a change of size.
        self.dp_world_size = self.world_size // (
            self._parallel.tensor_parallel_size * self._parallel.prefill_context_parallel_size
        )
        self.calls: dict[int, Calls] = {}  # By the number of experts, which is seldom more than one.
        self._masked: set[int] = set()
        self.earlier_stages = EarlierStages(device)

    def get_handle(self, kwargs: dict[str, Any]) -> Calls:
        if kwargs.keys() != _SHAPE:
            raise _seams.VLLM.moved(f"get_handle was given {', '.join(kwargs)}")
        experts = -(-kwargs["num_experts"] // self.world_size) * self.world_size
        if experts not in self.calls:
            self.calls[experts] = self._open(experts, kwargs["hidden"], kwargs["num_topk"])
        return self.calls[experts]

    def _open(self, experts: int, hidden: int, topk: int) -> Calls:
        # Room for rows to travel between the halves takes much memory, and only micro-batches use it.
        overlaps = self._parallel.use_ubatching
        options = {
            "max_tokens": _MICRO_BATCH_TOKENS if overlaps else PREFILL_TOKENS,
            "direct_bytes": min(self.world_size * _DIRECT_TOKENS * hidden * 2, _MOST_DIRECT_BYTES),
        } | self._options
        exchange = ferry_ep.Exchange(
            self.cpu_group,
            experts,
            hidden,
            topk,
            device=self._device,
            timeout=self._parallel.all2all_timeout_seconds or default_timeout(),
            window_bytes=ferry_ep.window_bytes_for(self.world_size, experts, hidden, topk, PREFILL_TOKENS),
            grow=True,  # Layers may differ in their widths, and some experts return fewer columns.
            **options,
        )
        exchange.backend.set_remedy(_RECOVER if self._parallel.enable_fault_tolerance else _RESTART)
        in_halves = options["max_tokens"] if options["max_tokens"] <= _MOST_TOKENS_IN_HALVES else 0
        return Calls(exchange, in_halves, options["direct_bytes"], self._parallel.enable_fault_tolerance)

    def destroy(self) -> None:
        while self.calls:
            _, calls = self.calls.popitem()
            calls.noting_failure(calls.exchange.synchronize)
            calls.exchange.close()

    def max_sms_used(self) -> int:
        return max((calls.exchange.num_sms for calls in self.calls.values()), default=0)

    def set_num_sms(self, num_sms: int) -> None:
        for calls in self.calls.values():
            calls.overlap_sms = min(num_sms, calls.exchange.num_sms)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Ranks compile for different times, so they wait for each other on the host, where that is no fault.

        A failure is raised even if the engine is to recover, since graphs captured after it lack the calls.
        """
        for calls in self.calls.values():
            calls.barrier = functools.partial(dist.barrier, self.cpu_group)
        try:
            yield
        finally:
            for calls in self.calls.values():
                calls.barrier = None
        for calls in self.calls.values():
            calls.noting_failure(calls.exchange.synchronize)
        self.raise_failure()

    def raise_failure(self) -> None:
        """For the steps that have ended. It waits only after a failure."""
        for calls in self.calls.values():
            calls.noting_failure(calls.exchange.check)
            if calls.failure is not None:
                raise ferry_ep.Error(f"the all-to-all has failed: {calls.failure}")
        self.earlier_stages.raise_failure()

    def query_fault(self) -> torch.Tensor:
        """vLLM asks in every step, so this only queues work."""
        if not self.calls or any(calls.failure is not None for calls in self.calls.values()):
            return torch.full((), bool(self.calls), device=self._device)
        return torch.cat([calls.exchange.status for calls in self.calls.values()]).any()

    def query_active_mask(self) -> torch.Tensor:
        """vLLM asks after a fault, so this may wait."""
        ranks = set(self._masked)
        for calls in self.calls.values():
            calls.noting_failure(calls.exchange.synchronize)
            ranks.update(() if calls.failure is None else calls.failure.ranks)
        flags = [rank in ranks for rank in range(self.world_size)]
        return torch.tensor(flags, dtype=torch.int32, device=self._device)

    def clean_buffers(self) -> None:
        self._masked.clear()

    def update_mask(self, rank: int, masked: bool = True) -> None:
        self._masked = self._masked | {rank} if masked else self._masked - {rank}

    def regroup(self) -> None:
        """Collective: clears any failure, and carries on without the masked ranks. Graphs stay valid."""
        for calls in self.calls.values():
            calls.exchange.step = 0  # vLLM discards the failed step on all ranks.
            try:
                calls.exchange.exclude(self._masked)
            except ferry_ep.PeerError as error:
                calls.failure = ferry_ep.PeerError(
                    f"the all-to-all cannot regroup with ranks {error.ranks}. Post the same order to all "
                    "servers, with any dead rank in removed_dp_ranks, or restart them",
                    error.ranks,
                )
                raise calls.failure from None
            calls.failure = None
        self.earlier_stages.clear()

    def disconnect_failed_ranks(self, ranks: list[int]) -> None:
        """vLLM asks this of the borrowed name, after `regroup` has dropped the connections."""

    def checkpoint_prepare(self) -> None:
        for calls in self.calls.values():
            calls.exchange.release()

    def checkpoint_restore(self) -> None:
        for calls in self.calls.values():
            calls.exchange.resume()
