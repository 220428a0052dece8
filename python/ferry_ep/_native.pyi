import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

class Type(enum.Enum):
    BYTE = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT32 = 3

class Layout(enum.Enum):
    EXPERT = 0
    RANK = 1
    MASKED = 2

class Quantize(enum.Enum):
    NONE = 0
    FP8 = 1
    FP8_POW2 = 2
    MXFP8 = 3
    NVFP4 = 4
    NVFP4_POW2 = 5

class ScaleLayout(enum.Enum):
    ROW = 0
    COLUMN = 1
    PACKED = 2
    TILED = 3

class Summation(enum.Enum):
    BY_RANK = 0
    BY_COLUMN = 1
    ONCE = 2
    FLAT = 3

class RoutingKind(enum.Enum):
    INT32 = 0
    INT64 = 1
    MAP = 2

class Output(enum.IntEnum):
    ROUTE = 0
    COUNTS = 1
    OVERFLOW = 2
    SOURCE_COUNTS = 3
    SOURCE_RANGES = 4
    WEIGHTS = 5
    TOPK_IDX = 6
    SOURCE_TOKENS = 7
    SOURCE_COLUMNS = 8
    X = 9
    SCALES = 10

class RoutingDistribution(enum.Enum):
    UNIFORM = 0
    GROUP_LIMITED = 1
    SKEWED = 2

class Route: ...

class Dispatched:
    route: Route
    unexpected: bool

class PendingDispatch: ...
class PendingCombine: ...

class Block:
    def __init__(self, address: int, size: int, given: tuple[int, int, int] | None = None) -> None: ...
    def needed_bytes(self) -> int: ...
    def spot_of(self, what: Output, /) -> tuple[int, int]: ...

class DispatchArgs:
    def __init__(
        self,
        x: tuple[int, int, int, Type, int],
        scales: tuple[int, int, int, Type, int] | None,
        quantize: Quantize,
        global_scale: int,
        scale_layout: ScaleLayout,
        how: Route | tuple[int, RoutingKind, int, int, Layout, int, int | None],
        weights: int | None,
        zero_unused: bool,
        sources: bool,
        wait_ns: int,
        num_sms: int,
        stream: int,
        drop: bool,
        counted: bool,
        agreed: str,
        expected_ranks: int,
        allocate: Callable[[Output, int, int], int],
        block: Block | None,
    ) -> None: ...
    def again(
        self, x: int, routing: int, stream: int, allocate: Callable[[Output, int, int], int], block: Block, /
    ) -> DispatchArgs: ...

class CombineArgs:
    def __init__(
        self,
        y: tuple[int, int, int, Type, int],
        route: Route,
        out: int,
        weights: int,
        scalars: tuple[int, int, bool] | None,
        ready: tuple[int, int, int] | None,
        rank_partials: bool,
        num_sms: int,
        summation: Summation,
        topk_weights: int,
        biases: tuple[int, int],
        wait_ns: int,
        stream: int,
        choices: tuple[int, RoutingKind, int, int] | None,
        copy: tuple[int, bool] | None,
        flag: bool,
    ) -> None: ...
    def again(
        self,
        y: int,
        out: int,
        topk_weights: int,
        ids: int,
        scratch: int,
        copy: int,
        route: Route,
        stream: int,
        /,
    ) -> CombineArgs: ...

class Config:
    device: str
    window_bytes: int
    direct_bytes: int
    num_sms: int
    timeout_seconds: float
    transport: str
    ranks_per_node: int
    message_bytes: int
    auto_exclude: bool

def default_timeout(otherwise: float, /) -> float: ...

class Exchange:
    step: int
    def __init__(
        self, rank: int, size: int, all_gather: Callable[[bytes], Iterable[bytes]], config: Config, /
    ) -> None: ...
    def run(self, args: DispatchArgs | CombineArgs, /) -> Dispatched | None: ...
    def reads_late(self, args: DispatchArgs | CombineArgs, most_tokens: int, /) -> bool: ...
    def send(self, args: DispatchArgs | CombineArgs, /) -> PendingDispatch | PendingCombine: ...
    def receive(self, pending: PendingDispatch | PendingCombine, stream: int, /) -> Dispatched | None: ...
    def dispatch_layout(
        self,
        ids: int,
        kind: RoutingKind,
        tokens: int,
        topk: int,
        experts: int,
        ranks: int,
        group_ranks: int,
        counts: int,
        in_rank: int,
        stream: int,
        /,
    ) -> None: ...
    def allocate(self, size: int, cuda_index: int, stream: int, /) -> torch.Tensor: ...
    def allocate_on_cpu(self, size: int, /) -> torch.Tensor: ...
    def synchronize(self) -> None: ...
    def finish(self) -> None: ...
    def abandon(self) -> None: ...
    def exclude(self, ranks: Sequence[int], /) -> None: ...
    def include(self, ranks: Sequence[int], /) -> None: ...
    def excluded(self) -> list[int]: ...
    def skip_silent_ranks(self, flags: int, /) -> None: ...
    def skipped(self) -> list[int]: ...
    def set_masked(self, ranks: Sequence[int], /) -> None: ...
    def masked(self) -> list[int]: ...
    def apply_masks(self) -> None: ...
    def in_minority(self) -> bool: ...
    def awaited(self) -> bool: ...
    def next_epoch(self) -> int: ...
    def captured(self) -> bool: ...
    def flag_heard(self) -> bool: ...
    def release(self) -> None: ...
    def resume(self) -> None: ...
    def status(self, cuda_index: int, /) -> torch.Tensor: ...
    def stats(self) -> dict[str, Any]: ...
    def window_bytes(self) -> int: ...
    def num_sms(self) -> int: ...
    def most_default_sms(self) -> int: ...
    def cycles_per_ns(self) -> float: ...
    def nodes(self) -> list[int]: ...
    def network(self) -> str: ...
    def plain_write_rate(
        self, rank: int, size: int, all_gather: Callable[[bytes], Iterable[bytes]], sent: int, /
    ) -> float: ...

class Footprint:
    window_bytes: int
    host_bytes: int
    registered_bytes: int

class RankTraffic:
    link_bytes: int
    link_in: int
    link_out: int
    net_bytes_sent: int
    net_bytes_received: int
    credit_bytes: int
    messages: int

class CallTraffic:
    low_latency: bool
    ranks: list[RankTraffic]

class Estimate:
    def __init__(
        self,
        ranks: int,
        num_experts: int,
        hidden: int,
        topk: int,
        max_tokens: int,
        ranks_per_node: int,
        tokens: int,
        on_cpu: bool,
        host_staged: bool,
        push: bool,
        layout: Layout,
        quantize: Quantize,
        has_capacity: bool,
        rank_partials: bool,
    ) -> None: ...
    def route(self, source: int, ids: torch.Tensor, /) -> None: ...
    def footprints(self) -> list[Footprint]: ...
    def members(self) -> list[list[int]]: ...
    def dispatch(self) -> CallTraffic: ...
    def combine(self) -> CallTraffic: ...

def draw_routing(
    distribution: RoutingDistribution, seed: int, experts: int, ids: torch.Tensor, /
) -> None: ...
def settings() -> list[dict[str, Any]]: ...
def unknown_settings() -> dict[str, str]: ...
def check_transport(name: str, origin: str, /) -> None: ...
def host_id() -> int: ...
def gpus() -> list[dict[str, Any]]: ...
def transports(one_host: bool, cuda_device: int, /) -> list[dict[str, Any]]: ...
def rdma_devices() -> list[str]: ...
def why_topology_unknown() -> str: ...
def nearness(a: str, b: str, /) -> int: ...
def rails_of_host(gpus: Sequence[str], nics: list[dict[str, Any]], setting: str, /) -> list[list[int]]: ...
def built_with_cuda() -> bool: ...
def message_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int, /) -> int: ...
def window_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int, /) -> int: ...
