"""DeepEP 2.5's `BucketBuffer`: collectives that work in place on its storage, for one group or several."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferry_ep.backend import Backend, checks

from .. import _arguments, _collectives
from .._arguments import at_least, public_call
from .._bytes import bytes_of
from .._sizes import RDMA_BYTES, align
from ..utils import EventOverlap
from .allocator import BufferAllocator, new_storage, planned_bytes
from .base import BufferBase

__all__ = ["BucketBuffer", "BucketSession"]

Tensors = torch.Tensor | Sequence[torch.Tensor]


class BucketSession:
    """Within it, the buffer's collectives also take tensors from outside its storage."""

    def __init__(self, buffer: "BucketBuffer") -> None:
        self.buffer, self.num_allocated_bytes = buffer, 0

    @public_call
    def __enter__(self) -> "BucketSession":
        if self.buffer._in_session:
            raise ValueError("a session is open already; end it first")
        self.buffer._in_session, self.num_allocated_bytes = True, 0
        return self

    def __exit__(self, *_: object) -> None:
        self.buffer._in_session = False

    @public_call
    def allocate(
        self, shapes: Any, dtype: torch.dtype = torch.float32, group: Any = None
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """The next parts of the storage, for one shape or for several."""
        listed, several = _arguments.shapes(shapes)
        tensors = []
        for shape in listed:
            start, size = self.num_allocated_bytes, math.prod(shape) * dtype.itemsize
            if start + size > self.buffer.num_bytes:
                raise ValueError(
                    f"the session would hold {start + size} bytes, but the buffer has "
                    f"{self.buffer.num_bytes}; make a larger one"
                )
            self.num_allocated_bytes += align(size, RDMA_BYTES)
            tensors.append(self.buffer.storage[start : start + size].view(dtype).view(shape))
        return tuple(tensors) if several else tensors[0]


class BucketBuffer(BufferBase):
    @public_call
    def __init__(
        self,
        group: Any,
        allocation_plan_or_num_bytes: BufferAllocator | int,
        sl_idx: int | None = None,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        """Collective in each group, in their order."""
        self.num_bytes = planned_bytes("allocation_plan_or_num_bytes", allocation_plan_or_num_bytes, 1)
        self.groups = list(group) if isinstance(group, (list, tuple)) else [group]
        if not self.groups:
            raise ValueError("group is an empty list; pass at least one group")
        settings = self.num_bytes, num_gpu_timeout_secs, explicitly_destroy
        super().__init__(self.groups[0], *settings)
        self._others = [BufferBase(each, *settings) for each in self.groups[1:]]
        for other in self._others:
            other._stream = self._stream  # The calls of all groups keep their order.
        self.storage = new_storage(allocation_plan_or_num_bytes, self.num_bytes, self._backend.device)
        self._in_session = False

    def session(self) -> BucketSession:
        return BucketSession(self)

    @public_call
    def get_context_idx(self, group: Any) -> int:
        if group is None and len(self.groups) == 1:
            return 0
        if group not in self.groups:
            raise ValueError(f"group is {group!r}; pass one of the buffer's {len(self.groups)} groups")
        return self.groups.index(group)

    @public_call
    def get_theoretical_num_sms(self, op: str, group: Any = None) -> int:
        """By Ferry's model of the link. As in DeepEP, an all-gather takes only 0."""
        checks.choice("op", op, ("reduce_scatter", "all_reduce", "all_gather"))
        return 0 if op == "all_gather" else align(max(2, self._member(group)._backend.num_sms), 2)

    @public_call
    def barrier(
        self,
        wait_comm_stream: bool = True,
        with_cpu_sync: bool = False,
        sequential: bool = True,
        group: Any = None,
    ) -> None:
        self._member(group)._barrier(wait_comm_stream, with_cpu_sync)

    @public_call
    def reduce_scatter(
        self,
        srcs: Tensors,
        comm_precision: str = "fp32",
        scale: float = 1.0,
        group: Any = None,
        num_sms: int | None = None,
        *,
        dsts: Tensors | None = None,
    ) -> EventOverlap:
        """The event's `wait()` returns this rank's shard of each sum. Values always travel in FP32."""
        checks.choice("comm_precision", comm_precision, ("fp32", "bf16"))
        return self._start("reduce_scatter", srcs, dsts, group, num_sms, functools.partial(_sum_shard, scale))

    @public_call
    def all_reduce(
        self,
        srcs: Tensors,
        scale: float = 1.0,
        group: Any = None,
        num_sms: int | None = None,
        *,
        dsts: Tensors | None = None,
    ) -> EventOverlap:
        """The event's `wait()` returns the sums, which have the same bits on all ranks."""
        return self._start("all_reduce", srcs, dsts, group, num_sms, functools.partial(_sum_whole, scale))

    @public_call
    def all_gather(
        self, srcs: Tensors, dsts: Tensors | None = None, group: Any = None, num_sms: int | None = None
    ) -> EventOverlap:
        """The event's `wait()` returns the gathered tensors. Without `dsts`, each source is its own shard."""
        return self._start("all_gather", srcs, dsts, group, num_sms, _gather)

    def _member(self, group: Any) -> BufferBase:
        return [self, *self._others][self.get_context_idx(group)]

    def _start(
        self,
        op: str,
        srcs: Any,
        dsts: Any,
        group: Any,
        num_sms: Any,
        run: Callable[[Backend, torch.Tensor, int], torch.Tensor],
    ) -> EventOverlap:
        member = self._member(group)
        backend = member._backend
        sms = self.get_theoretical_num_sms(op, group) if num_sms is None else at_least("num_sms", num_sms, 0)
        sources = [srcs] if isinstance(srcs, torch.Tensor) else list(srcs)
        given = (
            [None] * len(sources)
            if dsts is None
            else _arguments.contiguous_tensors("dsts", dsts, backend.device)
        )
        if not sources or len(given) != len(sources):
            raise ValueError(
                f"srcs has {len(sources)} tensors, and dsts {len(given)}; pass equally many, at least 1"
            )
        targets = [self._target(op, backend, *pair) for pair in zip(sources, given, strict=True)]
        # In a session, DeepEP has copied a tensor from outside its storage when the call returns.
        sources = [
            each if self._offset_of(each) is not None else _staged(op, backend, each) for each in sources
        ]
        later = []  # As in DeepEP, a tensor outside the storage is written in the wait.
        with member._scope(asynchronous=True) as scope:
            for source, target in zip(sources, targets, strict=True):
                result = bytes_of(run(backend, source.view(-1), member._sms(sms)))
                if self._offset_of(target) is None:
                    later.append((bytes_of(target), result))
                else:
                    bytes_of(target).copy_(result)
            scope.keep(sources, [result for _, result in later])

        @public_call
        def finish() -> Tensors:
            for target, result in later:
                target.copy_(result)
            return targets[0] if isinstance(srcs, torch.Tensor) else targets

        scope.event.register_hook_after_wait(finish)
        vars(scope.event).update(num_sms=sms)
        return scope.event

    def _target(self, op: str, backend: Backend, source: Any, given: torch.Tensor | None) -> torch.Tensor:
        """Checks a source, and returns where its result goes."""
        dtypes = () if op == "all_gather" else (torch.float32,)
        checks.tensor(
            "srcs", source, backend.device, (None,) * getattr(source, "ndim", 0), "any shape", *dtypes
        )
        count, offset = source.numel(), self._offset_of(source)
        if count == 0 or (op != "all_gather" and count % backend.ranks != 0):
            multiple = 1 if op == "all_gather" else backend.ranks
            raise ValueError(f"srcs has a tensor of {count} elements; pass a positive multiple of {multiple}")
        if offset is not None:
            _arguments.contiguous("srcs", source, backend.device)
        length = {"all_gather": count * backend.ranks, "reduce_scatter": count // backend.ranks}.get(
            op, count
        )
        if given is not None:
            if given.nbytes != length * source.element_size():
                raise ValueError(
                    f"dsts has a tensor of {given.nbytes} bytes; pass {length * source.element_size()}"
                )
            return given if self._in_session else bytes_of(given).view(source.dtype)
        if offset is None:
            if not self._in_session:
                raise ValueError(
                    "srcs has a tensor from outside the buffer's storage; pass it within a session()"
                )
            return torch.empty(length, dtype=source.dtype, device=backend.device)
        shift = {"all_gather": -count, "reduce_scatter": length}.get(op, 0) * backend.rank
        start, size = offset + shift * source.element_size(), length * source.element_size()
        if start < 0 or start + size > self.num_bytes:
            raise ValueError(
                f"srcs has a shard at byte {offset} of the storage, so the gathered tensor would lie outside "
                f"it; pass shard {backend.rank} of a tensor in the storage, or pass dsts"
            )
        return self.storage[start : start + size].view(source.dtype)

    def _offset_of(self, tensor: torch.Tensor) -> int | None:
        offset = tensor.data_ptr() - self.storage.data_ptr()
        return offset if 0 <= offset < self.num_bytes else None

    def _release(self) -> None:
        for other in self._others:
            other._release()
        self.storage = self.storage.new_empty(0)
        super()._release()


def _staged(op: str, backend: Backend, source: torch.Tensor) -> torch.Tensor:
    """Only an all-gather within one node reads its source in place."""
    if op == "all_gather" and max(backend.nodes) == 0:
        return source.contiguous()
    return source.clone(memory_format=torch.contiguous_format)


def _gather(backend: Backend, source: torch.Tensor, num_sms: int) -> torch.Tensor:
    return _collectives.all_gather(backend, source)


def _sum_shard(scale: float, backend: Backend, source: torch.Tensor, num_sms: int) -> torch.Tensor:
    sums = _collectives.reduce_scatter(backend, source.view(backend.ranks, -1), num_sms)
    return sums if scale == 1 else sums.mul_(scale)


def _sum_whole(scale: float, backend: Backend, source: torch.Tensor, num_sms: int) -> torch.Tensor:
    return _collectives.all_gather(backend, _sum_shard(scale, backend, source, num_sms))
