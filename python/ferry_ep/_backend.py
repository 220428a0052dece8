"""An exchange below its argument checks and autograd. It makes checked calls on real tensors."""

import atexit
import contextlib
import functools
import math
import sys
import threading
import weakref
from typing import Any, Final, NoReturn

import torch

from . import _native, _outputs
from ._errors import Error
from ._launch import CombineLaunch, DispatchLaunch, describe_dispatch
from ._native import Output, PendingCall
from ._pool import Pool
from ._requests import ROUTING_KINDS, Call, CombineCall, Combined, DispatchCall, PieceMapCall
from ._results import Dispatched, new_route

_MIN_POOLED_BYTES: Final = 4 << 20
_MAX_EXPERTS: Final = 8192


class _Closed:
    """Takes the place of the library's exchange, so that no call needs to check for it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Error("the exchange is closed; make a new one")


class _CountsToHost(DispatchLaunch):
    """A dispatch whose counts go straight to pinned memory, so that reading them waits for no row."""

    def allocate(self, call: DispatchCall, what: Output, rows: int, size: int) -> torch.Tensor:
        counts, planned = self.backend._host_counts
        if what is Output.COUNTS:
            return counts
        # The library asks for the rows after it has queued the plan, and before it queues their move.
        if what is Output.X:
            planned.record(torch.cuda.current_stream(self.backend.device))
        return super().allocate(call, what, rows, size)


class _BalancedLaunch(DispatchLaunch):
    """A balanced dispatch with a host wait. It tells its `HostPlan` where the planning begins and ends."""

    def allocate(self, call: DispatchCall, what: Output, rows: int, size: int) -> torch.Tensor:
        tensor = DispatchLaunch.allocate(self, call, what, rows, size)
        replicas: Any = call.route.replicas
        if what is Output.X:
            replicas.on_host.after_planning()
        elif what is Output.COUNTS:
            replicas.on_host.before_planning(tensor)
        return tensor


class Backend:
    """All calls queue their work on the current stream, and none records a gradient."""

    def __init__(self, native: _native.Exchange, rank: int, device: torch.device) -> None:
        self.native, self.rank, self.device, self.on_gpu = native, rank, device, device.type == "cuda"
        self._window_bytes, self.closed = 0, False
        self.read_properties()
        self.ranks = len(self.nodes)
        self.cuda_index = device.index if self.on_gpu else -1
        self.launcher = _native.Launcher(native, self.cuda_index)
        # It gives the current stream, or 0 on CPU. `torch.cuda.current_stream` takes several microseconds.
        self.stream = self.launcher.stream
        self.id = id(self)  # For the settings of a `LaunchCache`.
        self._host_counts_lock = threading.Lock()
        self.torch_pool = Pool(device)
        weakref.finalize(self, self.torch_pool.close).atexit = False
        _OPEN.add(self)

    def read_properties(self) -> None:
        """They can change when a new process joins."""
        if not self.closed:
            self.nodes = tuple(self.native.nodes())
            self.info, self.num_sms = self.native.info(), self.native.num_sms()

    def start(self, call: Call, split: bool = False) -> PendingCall:
        """Queues the send half if `split`, and otherwise the whole call."""
        if isinstance(call, DispatchCall):
            replicas = call.route.replicas if call.route.shape.rows is None else None
            kind = DispatchLaunch if replicas is None or replicas.on_host is None else _BalancedLaunch
            return kind(self, call, split).start(call)
        return CombineLaunch(self, call, split).start(call)

    def dispatch(self, call: DispatchCall) -> Dispatched:
        result: Dispatched = self.start(call).result
        return result

    def combine(self, call: CombineCall) -> Combined:
        result: Combined = self.start(call).result
        return result

    def dispatch_with_host_counts(self, call: DispatchCall) -> Dispatched:
        """A new dispatch without a capacity, whose `counts` are in host memory and can be read at once."""
        if not self.on_gpu:
            return self.dispatch(call)
        launch = _CountsToHost(self, call, False)
        with self._host_counts_lock:
            counts, planned = self._host_counts
            got: Dispatched = launch.start(call).result
            planned.synchronize()
            got.counts = counts[: call.route.shape.local_experts].clone()
        return got

    def balance(self, call: DispatchCall, ranks: int, own_experts: int) -> tuple[torch.Tensor, ...]:
        """The routing, the slots' experts and the experts' rows, of the C++ API's call of this name."""
        routing, slot_experts, expert_rows = outputs = _outputs.empty_plan(call, ranks, own_experts)
        self.native.balance(describe_dispatch(call), call, routing, slot_experts, expert_rows, self.stream())
        return outputs

    def map_pieces(self, call: PieceMapCall) -> tuple[torch.Tensor, torch.Tensor]:
        """The map and the checksum of the C++ API's call of this name."""
        routing, checksum = _outputs.empty_piece_map(call)
        call = call._replace(slot_experts=call.slot_experts.contiguous())
        self.native.map_pieces(call, call.slot_experts.shape[1], routing, checksum, self.stream())
        return routing, checksum

    def dispatch_layout(
        self, ids: torch.Tensor, num_experts: int, ranks: int, node_ranks: int
    ) -> tuple[torch.Tensor, ...]:
        """The counts by expert, by rank and by node, and the map, of the C++ API's call of this name."""
        lengths = num_experts, ranks, -(-ranks // node_ranks)
        counts = ids.new_empty(sum(lengths), dtype=torch.int32)
        in_rank = ids.new_empty((ids.shape[0], ranks), dtype=torch.bool)
        routing = ROUTING_KINDS[ids.dtype], ids.shape[1], num_experts
        self.native.dispatch_layout(ids, routing, len(ids), ranks, node_ranks, counts, in_rank, self.stream())
        return *counts.split_with_sizes(lengths), in_rank

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        """Sends row r to rank r, with no host wait."""
        routing = torch.eye(self.ranks, dtype=torch.bool, device=self.device)
        route = new_route(routing, self.ranks, 1, "rank", self.ranks)
        return self.dispatch(DispatchCall(route, rows, None, routing, num_sms=int(self.on_gpu))).x

    def barrier(self) -> None:
        """Makes the current stream wait for all ranks."""
        self.all_to_all(torch.zeros(self.ranks, 4, dtype=torch.float32, device=self.device))

    def most_terms(self, topk: int, summation: str) -> int:
        """The least `terms` of such a combine."""
        return _native.most_terms(_native.Summation[summation.upper()], topk, self.ranks, max(self.nodes) + 1)

    def flag_heard(self) -> bool:
        """Whether any rank passed `flag` to the last call, a combine. It waits for the device."""
        return self.native.flag_heard()

    def set_remedy(self, remedy: str) -> None:
        """A failed call's error ends in this, in place of the advice to call `exclude`."""
        self.native.set_remedy(remedy)

    def capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def allocate(self, size: int) -> torch.Tensor:
        """Bytes of the direct pool."""
        allocate = self.native.allocate  # It raises if the exchange is closed.
        if size == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        self.torch_pool.make_room()
        return allocate(size, self.cuda_index, self.stream())

    def pool(self, size: int | None = None) -> contextlib.AbstractContextManager[None]:
        """Within it torch allocates from the direct pool. It does nothing if `size` bytes could never fit."""
        return self.torch_pool.context(self.native.direct_memory(), size)

    def in_pool(self, tensor: torch.Tensor) -> bool:
        return self.native.direct_memory().holds(tensor.data_ptr())

    def pools(self, size: int) -> bool:
        """Torch caches no CPU memory, so an output of many bytes comes from the library, which does."""
        return not self.on_gpu and size >= _MIN_POOLED_BYTES

    def empty_rows(self, like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if not self.pools(size := math.prod(shape) * dtype.itemsize):
            return like.new_empty(shape, dtype=dtype)
        # It is not a view of the bytes, because autograd would not let anyone change a view in place.
        storage = self.native.allocate_on_cpu(size).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)

    def keep_for_stream(self, values: list[Any]) -> None:
        """Keeps the GPU tensors among them from reuse until the current stream has done with them."""
        stream = torch.cuda.current_stream(self.device)
        for value in values:
            if isinstance(value, torch.Tensor) and value.is_cuda:
                value.record_stream(stream)

    def window_bytes(self) -> int:
        """Once the exchange is closed, this is what it held last."""
        if not self.closed:
            self._window_bytes = self.native.window_bytes()
        return self._window_bytes

    def abandon(self) -> None:
        if not self.closed:
            self.native.abandon()

    def close(self) -> None:
        if self.closed:
            return
        self.window_bytes()
        native, self.native, self.closed = self.native, _Closed(), True  # type: ignore[assignment]
        self.launcher.close()
        try:
            native.finish()
        finally:
            self.launcher.drop_open_calls()
            self.torch_pool.close()
            del native  # Its end tells the peers, and a traceback would keep it.

    @functools.cached_property
    def _host_counts(self) -> tuple[torch.Tensor, torch.cuda.Event]:
        return torch.empty(_MAX_EXPERTS, dtype=torch.int32, device="cpu", pin_memory=True), torch.cuda.Event()


_OPEN: Final[weakref.WeakSet[Backend]] = weakref.WeakSet()


@atexit.register
def _announce_exit() -> None:
    """Python need not destroy an exchange at exit, and the peers would then wait for their timeout."""
    for backend in _OPEN:
        if not backend.closed:
            backend.native.announce_exit()


@atexit.register
def _abandon_after_a_crash() -> None:
    """Otherwise the process would outlive its traceback for as long as a queued call waits for a peer."""
    if hasattr(sys, "last_value"):
        for backend in _OPEN:
            backend.abandon()
