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
    ZIPF = 3

_Rows = tuple[int, int, Type, int]
_Routing = tuple[RoutingKind, int, int]

class Call:
    memory: list[tuple[Output | None, torch.Tensor]]
    flagged: bool
    arena_bytes_needed: int
    def span_in_arena(self, what: Output, /) -> tuple[int, int] | None: ...

class DispatchArgs:
    def __init__(
        self,
        x: _Rows,
        scales: _Rows | None,
        routing: _Routing | None,
        layout: Layout,
        align: int,
        capacity: int | None,
        quantize: Quantize,
        scale_layout: ScaleLayout,
        zero_unused: bool,
        sources: bool,
        num_sms: int,
        drop: bool,
        counted: bool,
        agreed: str,
        flag: bool,
        dropped_tokens: int,
        auxiliary: bool,
    ) -> None: ...

class CombineArgs:
    def __init__(
        self,
        y: _Rows,
        given_ids: _Routing | None,
        sum_scalars: bool | None,
        ready: tuple[int, int] | None,
        rank_partials: bool,
        num_sms: int,
        summation: Summation,
        flag: bool,
        always_copy: bool,
        quantize: Quantize,
        terms: int,
    ) -> None: ...

class Launcher:
    def __init__(self, exchange: Exchange, cuda_index: int, /) -> None: ...
    def stream(self) -> int: ...
    def wrap(self, value: object, /) -> torch.Tensor: ...
    def receive(self, started: Call, /) -> Any: ...
    def close(self) -> None: ...
    def drop_open_calls(self) -> None: ...

class PreparedLaunch:
    split: bool
    args: DispatchArgs | CombineArgs
    waits_on_host: bool
    has_result_after_send: bool
    copies_inputs: bool
    arena_bytes: int
    supply: list[Any]
    def __init__(self, launcher: Launcher, split: bool, /) -> None: ...
    def allocate_ahead(
        self, index: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype
    ) -> None: ...
    def start(self, call: tuple[Any, ...], /) -> PendingCall: ...
    def receive_reads_input(self, call: tuple[Any, ...], max_tokens: int, /) -> bool: ...

class PendingCall:
    launch: Any
    call: Any
    started: Call
    result: Any
    outputs: list[Any]
    memory: list[tuple[Output | None, torch.Tensor]]
    def __init__(self, launch: PreparedLaunch, call: tuple[Any, ...], /) -> None: ...
    def hold(self, watch: bool, /) -> Call: ...
    def allocate(self, what: Output, rows: int, size: int, /) -> None: ...
    def dispatched(self, route: object, /) -> Any: ...
    def receive(self) -> Any: ...
    def make_public(self, backend: object, traced: object, /) -> Any: ...
    def receive_without_gradients(self, public_pending: object, /) -> Any: ...
    def __call__(self) -> None: ...

class LaunchCache:
    def start(
        self, settings: tuple[Any, ...], tensors: tuple[Any, ...], route: object, /
    ) -> PendingCall | None: ...
    def start_for_deep_ep(
        self, settings: tuple[Any, ...], tensors: tuple[Any, ...], route: object, /
    ) -> Any: ...
    def started(self) -> int: ...
    def insert(
        self,
        settings: tuple[Any, ...],
        tensors: tuple[Any, ...],
        accepts: Callable[..., bool],
        launch: PreparedLaunch,
        call: tuple[Any, ...],
        /,
    ) -> None: ...
    def size(self) -> int: ...
    def clear(self) -> None: ...

class Info:
    max_default_sms: int
    cycles_per_ns: float
    network: str

class LinkCosts:
    target: int
    load_ns: float
    idle_fence_ns: float
    fence_ns: float
    read_rate: float
    write_rate: float
    verified: bool

class Config:
    device: str
    window_bytes: int
    direct_bytes: int
    large_batches: bool
    num_sms: int
    timeout_seconds: float
    transport: str
    ranks_per_node: int
    message_bytes: int
    auto_exclude: bool
    grow: bool
    max_ranks: int
    def size_low_latency(
        self, ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int, round_once: bool, /
    ) -> None: ...

def most_terms(summation: Summation, topk: int, ranks: int, nodes: int, /) -> int: ...
def default_timeout(otherwise: float, /) -> float: ...

class Invitation:
    rank: int
    config: Config
    note: str

def read_ticket(ticket: str, /) -> Invitation: ...

class DirectMemory:
    bytes: int
    def holds(self, address: int, /) -> bool: ...

# These three are only in a build with CUDA.
class Segments:
    overflowed: bool
    def __init__(self, memory: DirectMemory, cuda_index: int, stream: int, for_graph: bool, /) -> None: ...
    def enter(self) -> None: ...
    def leave(self) -> None: ...
    def reclaim(self, address: int, /) -> None: ...

def segment_functions() -> tuple[int, int]: ...
def capture_id(cuda_index: int, stream: int, /) -> int: ...

class Exchange:
    step: int
    def __init__(
        self, rank: int, size: int, all_gather: Callable[[bytes], Iterable[bytes]], config: Config, /
    ) -> None: ...
    def describe_route(self, route: Call, /) -> tuple[list[int], int]: ...
    def copy_route(self, route: Call, memory: int, stream: int, /) -> None: ...
    def restore_route(self, description: tuple[list[int], int], memory: torch.Tensor, /) -> Call: ...
    def enable_balancing(self, balancing: Balancing, /) -> None: ...
    def balance(
        self,
        args: DispatchArgs,
        call: tuple[Any, ...],
        routing: torch.Tensor,
        slot_experts: torch.Tensor,
        expert_rows: torch.Tensor,
        stream: int,
        /,
    ) -> None: ...
    def map_pieces(
        self, call: tuple[Any, ...], slots: int, routing: torch.Tensor, checksum: torch.Tensor, stream: int, /
    ) -> None: ...
    def dispatch_layout(
        self,
        ids: torch.Tensor,
        routing: _Routing,
        tokens: int,
        ranks: int,
        node_ranks: int,
        counts: torch.Tensor,
        in_rank: torch.Tensor,
        stream: int,
        /,
    ) -> None: ...
    def allocate(self, size: int, cuda_index: int, stream: int, /) -> torch.Tensor: ...
    def direct_memory(self) -> DirectMemory: ...
    def allocate_on_cpu(self, size: int, /) -> torch.Tensor: ...
    def synchronize(self) -> None: ...
    def finish(self) -> None: ...
    def abandon(self) -> None: ...
    def announce_exit(self) -> None: ...
    def exclude(self, ranks: Sequence[int], /) -> None: ...
    def include(self, ranks: Sequence[int], recapture: bool = False, /) -> None: ...
    def invite(self, rank: int, note: str, /) -> str: ...
    @staticmethod
    def join(ticket: str, device: str, wait: bool, wait_seconds: float | None, /) -> Exchange: ...
    def joining(self) -> list[int]: ...
    def excluded(self) -> list[int]: ...
    def skip_silent_ranks(self, flags: int, /) -> None: ...
    def skipped(self) -> list[int]: ...
    def set_remedy(self, remedy: str, /) -> None: ...
    def set_masked(self, ranks: Sequence[int], /) -> None: ...
    def masked(self) -> list[int]: ...
    def apply_masks(self) -> None: ...
    def in_minority(self) -> bool: ...
    def failed(self) -> bool: ...
    def awaited(self) -> bool: ...
    def call_count(self) -> int: ...
    def captured(self) -> bool: ...
    def flag_heard(self) -> bool: ...
    def release(self) -> None: ...
    def resume(self) -> None: ...
    def status(self, cuda_index: int, /) -> torch.Tensor: ...
    def stats(self) -> dict[str, Any]: ...
    def window_bytes(self) -> int: ...
    def num_sms(self) -> int: ...
    def info(self) -> Info: ...
    def nodes(self) -> list[int]: ...
    def measure_link(
        self, rank: int, size: int, all_gather: Callable[[bytes], Iterable[bytes]], /
    ) -> list[LinkCosts]: ...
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

class Balancing:
    def __init__(self, num_experts: int, spare_experts: int, expert_bytes: int, /) -> None: ...
    def slots(self, ranks: int, /) -> int: ...

class BalanceEstimate:
    def __init__(self, balancing: Balancing, nodes: Sequence[int], hidden: int, topk: int, /) -> None: ...
    def count(self, source: int, ids: torch.Tensor, /) -> None: ...
    def assign(self, source: int, ids: torch.Tensor, /) -> None: ...
    def slot_experts(self) -> list[int]: ...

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
        local_pass: bool,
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
    distribution: RoutingDistribution, model_seed: int, seed: int, experts: int, ids: torch.Tensor, /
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
def share_nics(ranks: int, nics: int, /) -> list[list[int]]: ...
def rails_of_rank(gpus: Sequence[str], own: int, nics: list[dict[str, Any]], /) -> list[str]: ...
def built_with_cuda() -> bool: ...
def message_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int, /) -> int: ...
def window_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int, /) -> int: ...
