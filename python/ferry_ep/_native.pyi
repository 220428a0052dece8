import enum
from collections.abc import Callable, Iterable

import torch

class Type(enum.Enum):
    BYTE = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT32 = 3

class Layout(enum.Enum):
    EXPERT = 0
    RANK = 1

class RoutingKind(enum.Enum):
    INT32 = 0
    INT64 = 1
    MAP = 2

class Output(enum.IntEnum):
    ROUTE = 0
    COUNTS = 1
    OVERFLOW = 2
    WEIGHTS = 3
    TOPK_IDX = 4
    X = 5
    SCALES = 6

class Route: ...

class Config:
    device: str
    window_bytes: int
    direct_bytes: int
    num_sms: int
    timeout_seconds: float
    transport: str
    ranks_per_node: int
    message_bytes: int

class Exchange:
    def __init__(
        self, rank: int, size: int, all_gather: Callable[[bytes], Iterable[bytes]], config: Config, /
    ) -> None: ...
    def dispatch(
        self,
        x: tuple[int, int, int, Type, int],
        scales: tuple[int, int, int, Type, int] | None,
        routing: tuple[int, RoutingKind, int, int] | None,
        weights: int | None,
        layout: Layout,
        align: int,
        capacity: int | None,
        route: Route | None,
        zero_unused: bool,
        stream: int,
        allocate: Callable[[Output, int, int], int],
    ) -> Route: ...
    def combine(
        self,
        y: tuple[int, int, int, Type, int],
        route: Route,
        out: int,
        weights: int,
        scalars: tuple[int, int] | None,
        stream: int,
    ) -> None: ...
    def allocate(self, size: int, cuda_index: int, /) -> torch.Tensor: ...
    def allocate_on_cpu(self, size: int, /) -> torch.Tensor: ...
    def synchronize(self) -> None: ...
    def finish(self) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def window_bytes(self) -> int: ...
    def num_sms(self) -> int: ...
    def nodes(self) -> list[int]: ...
    def network(self) -> str: ...
    def plain_write_rate(
        self, rank: int, size: int, all_gather: Callable[[bytes], Iterable[bytes]], sent: int, /
    ) -> float: ...

def built_with_cuda() -> bool: ...
def message_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int, /) -> int: ...
def window_bytes_for(ranks: int, num_experts: int, hidden: int, topk: int, max_tokens: int, /) -> int: ...
