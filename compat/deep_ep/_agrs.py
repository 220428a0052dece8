"""The all-gather sessions of `ElasticBuffer`, which DeepEP calls AGRS.

Results are new tensors, so a session only counts what DeepEP's would hold.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ferry_ep.backend import adapt_group

from . import _arguments, _collectives
from ._arguments import at_least, public_call
from ._sizes import PAGE_BYTES, TMA_BYTES, align
from .buffers.base import BufferBase

Shapes = Sequence[int] | Sequence[Sequence[int]]


@dataclass
class _Session:
    num_bytes: int = 0
    all_gathers: int = 0


def _session_bytes(ranks: int, sizes: Sequence[int]) -> int:
    return sum(align(ranks * size, TMA_BYTES) for size in sizes)


class AllGatherSessions(BufferBase):
    _session_limits: _Session | None = None
    _session: _Session | None = None

    @staticmethod
    @public_call
    def get_agrs_num_max_session_bytes(group: Any, shapes: Shapes, dtype: torch.dtype) -> int:
        sizes = [math.prod(shape) * dtype.itemsize for shape in _arguments.shapes(shapes)[0]]
        return _session_bytes(adapt_group(group).size, sizes)

    @staticmethod
    @public_call
    def get_agrs_buffer_size_hint(group: Any, num_max_session_bytes: int) -> int:
        return align(at_least("num_max_session_bytes", num_max_session_bytes, 0), PAGE_BYTES)

    @public_call
    def agrs_set_config(self, num_max_session_bytes: int, num_max_all_gathers_per_session: int) -> None:
        """Collective."""
        size = align(at_least("num_max_session_bytes", num_max_session_bytes, 1), TMA_BYTES)
        calls = at_least("num_max_all_gathers_per_session", num_max_all_gathers_per_session, 1)
        self._barrier(with_cpu_sync=True)
        self._session_limits = _Session(size, calls)

    @public_call
    def create_agrs_session(self) -> None:
        if self._session is not None:
            raise ValueError("a session is open already; call destroy_agrs_session first")
        self._session = _Session()

    @public_call
    def destroy_agrs_session(self) -> None:
        self._open_session()
        self._session = None

    @contextlib.contextmanager
    def agrs_new_session(self, enabled: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if enabled:
                self.create_agrs_session()
                stack.callback(self.destroy_agrs_session)
            yield

    @public_call
    def agrs_get_inplace_tensor(
        self, shapes: Shapes, dtype: torch.dtype
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Memory for the inputs of the next `all_gather`: one tensor, or one for each of several shapes."""
        listed, several = _arguments.shapes(shapes)
        self._bytes_with([math.prod(shape) * dtype.itemsize for shape in listed])
        tensors = tuple(torch.empty(shape, dtype=dtype, device=self._backend.device) for shape in listed)
        return tensors if several else tensors[0]

    @public_call
    def all_gather(self, t: torch.Tensor | Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """Returns [ranks, *shape] for each tensor, and a function that makes the current stream wait."""
        backend, session = self._backend, self._open_session()
        tensors = _arguments.contiguous_tensors("t", t, backend.device)
        session.num_bytes = self._bytes_with([each.nbytes for each in tensors])
        session.all_gathers += 1
        with self._scope(asynchronous=True) as scope:
            gathered = [_collectives.all_gather(backend, each) for each in tensors]
            scope.keep(tensors, gathered)

        @public_call
        def wait() -> None:
            if self._session is not session:
                raise ValueError("the session of this all_gather has ended; wait before destroy_agrs_session")
            scope.event.current_stream_wait()

        return *gathered, wait

    def _open_session(self) -> _Session:
        if self._session is None:
            raise ValueError("no session is open; call create_agrs_session, or use agrs_new_session")
        return self._session

    def _bytes_with(self, sizes: Sequence[int]) -> int:
        """The session's bytes after one more all-gather of tensors of these sizes, which must fit."""
        session, limits = self._open_session(), self._session_limits
        if limits is None:
            raise ValueError("the sessions have no limits yet; call agrs_set_config first")
        total = session.num_bytes + _session_bytes(self._backend.ranks, sizes)
        if total > limits.num_bytes:
            raise ValueError(
                f"the session would hold {total} bytes, but num_max_session_bytes is {limits.num_bytes}; "
                "raise that, or start a new session"
            )
        if session.all_gathers >= limits.all_gathers:
            raise ValueError(
                f"num_max_all_gathers_per_session is {limits.all_gathers}, and the session has made them; "
                "raise that, or start a new session"
            )
        return total
