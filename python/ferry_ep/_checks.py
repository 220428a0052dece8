"""Checks of what only Python knows: types, devices and shapes. The library checks the limits."""

import datetime
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch

SUMMABLE = (torch.bfloat16, torch.float16, torch.float32)
Shape = tuple[int | None, ...]


def integer(name: str, value: Any, bits: int = 63) -> int:
    try:
        # torch.compile would take `index` of a symbolic size as a reason to fix its value.
        number = value if type(value) is int else operator.index(value)
    except TypeError:
        raise ValueError(f"{name} is {value!r}; pass an integer") from None
    if not -(1 << bits) < number < 1 << bits:
        raise ValueError(f"{name} is {number}; use a value below 2**{bits}")
    return number


def at_least(name: str, value: Any, minimum: int) -> int:
    number = integer(name, value, bits=62)
    if number < minimum:
        raise ValueError(f"{name} is {number}; use {minimum} or more")
    return number


def num_sms(value: Any) -> int:
    """The library takes 0 for the default."""
    if value is None:
        return 0
    number = integer("num_sms", value, bits=31)
    if number < 1:
        raise ValueError(f"num_sms is {number}; use 1 or more, or None for the default")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; pass True or False")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        *others, last = (f'"{each}"' for each in choices)
        raise ValueError(f"{name} is {value!r}; use {', '.join(others)} or {last}")
    return value


def seconds(name: str, value: Any) -> float:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if not isinstance(value, int | float):
        raise ValueError(f"{name} is {value!r}; pass a number of seconds, or a timedelta")
    return float(value)


def tensor(
    name: str, value: Any, device: torch.device, shape: Shape, meaning: str, *dtypes: torch.dtype
) -> torch.Tensor:
    """`shape` has None for any size, and `meaning` names its dimensions. Without `dtypes`, any will do."""
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{name} is a {type(value).__name__}; pass a dense tensor of shape {meaning}")
    if value.layout is not torch.strided:
        raise ValueError(f"{name} has layout {value.layout}; pass a dense tensor, with {name}.to_dense()")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}; move it to the exchange's device, {device}")
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for want, size in zip(shape, sizes):  # noqa: B905
        fits = fits and (want is None or want == size)
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(sizes)}; pass {meaning} = [{wanted}]")
    if dtypes and value.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {value.dtype}; pass {' or '.join(map(str, dtypes))}")
    return value


def weights(name: str, value: Any, device: torch.device, shape: Shape, meaning: str) -> torch.Tensor:
    checked = tensor(name, value, device, shape, meaning)
    if checked.dtype is not torch.float32:
        raise ValueError(f"{name} has dtype {checked.dtype}; pass torch.float32, with {name}.float()")
    return dense(checked)


def dense(value: torch.Tensor) -> torch.Tensor:
    """The library reads plain memory, which lacks the sign of a view that torch negates lazily."""
    return value.contiguous().resolve_neg()


def device(value: Any) -> torch.device:
    """As in torch, a number is the index of a GPU."""
    name = f"cuda:{value}" if type(value) is int else value
    try:
        parsed = torch.device(name) if isinstance(name, str | torch.device) else None
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f'device is {value!r}; use "cuda", "cuda:N" or "cpu"')
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return parsed


def rank(name: str, value: Any, group_size: int) -> int:
    number = integer(name, value)
    if not 0 <= number < group_size:
        raise ValueError(f"{name} is {number}; use a rank from 0 to {group_size - 1}")
    return number


def ranks(value: Any) -> list[int]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ValueError(f"ranks is {value!r}; pass a list of ranks, such as a PeerError's")
    return [integer("a rank in ranks", each, bits=31) for each in value]
