"""Checks of the arguments that the buffers share. They raise `ValueError`: see `public_call`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Final, ParamSpec, TypeVar

import torch

from ferry_ep.backend import as_matrix, checks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
MaybeTensor = torch.Tensor | None
Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
at_least = checks.at_least
# Where Ferry's callers have a pending call to receive, DeepEP's have a hook to call.
_HOOK_WORDS: Final = {
    "pending has been received already": "this hook has run already",
    "pending was sent": "this hook's call was made",
    "receive each call once": "call each hook once",
}


class ArgumentError(ValueError, AssertionError, RuntimeError):
    """Nothing was sent. DeepEP raises one of these three, depending on where it makes the check."""


def as_argument_error(error: ValueError) -> BaseException:
    if isinstance(error, ArgumentError):
        return error
    message = str(error)
    for ours, theirs in _HOOK_WORDS.items():
        message = message.replace(ours, theirs)
    return ArgumentError(message).with_traceback(error.__traceback__)


def public_call(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Its results are outside autograd, as callers write their own backward passes."""

    @functools.wraps(method)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        # `torch.no_grad` would be a tenth of a decode call's time on the host.
        tracking = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            return method(*arguments, **keywords)
        except ValueError as error:
            raise as_argument_error(error) from None
        finally:
            torch._C._set_grad_enabled(tracking)

    return call


def matrix(name: str, value: Any, device: torch.device, rows: int | None = None) -> torch.Tensor:
    return as_matrix(checks.tensor(name, value, device, (rows, None), "[tokens, columns]"))


def data_and_scales(
    x: Any, device: torch.device, tokens: int | None = None
) -> tuple[torch.Tensor, MaybeTensor]:
    if not isinstance(x, (tuple, list)):
        return matrix("x", x, device, tokens), None
    if len(x) != 2:
        raise ValueError(f"x has {len(x)} parts; pass a tensor, or (data, scales)")
    data = matrix("x", x[0], device, tokens)
    return data, matrix("x's scales", x[1], device, data.shape[0])


def ids(value: Any, device: torch.device, tokens: int | None = None) -> torch.Tensor:
    dtypes = torch.int64, torch.int32
    return checks.dense(checks.tensor("topk_idx", value, device, (tokens, None), "[tokens, topk]", *dtypes))


def floats(name: str, value: Any, device: torch.device, shape: checks.Shape, meaning: str) -> MaybeTensor:
    return None if value is None else checks.weights(name, value, device, shape, meaning)


def expert_rows(name: str, value: Any, device: torch.device, *rows: int) -> torch.Tensor:
    meaning = "[the dispatch's rows, hidden]"
    return as_matrix(checks.tensor(name, value, device, (*rows, None), meaning, *checks.SUMMABLE))


def parts_of(bias: Any) -> list[Any]:
    parts = bias if isinstance(bias, (tuple, list)) else (bias,)
    if len(parts) > 2:
        raise ValueError(f"bias has {len(parts)} parts; pass one tensor or two")
    return [part for part in parts if part is not None]


def biases(bias: Any, y: torch.Tensor, tokens: int) -> list[torch.Tensor]:
    return [
        checks.dense(
            checks.tensor("bias", part, y.device, (tokens, y.shape[-1]), "[tokens, hidden]", y.dtype)
        )
        for part in parts_of(bias)
    ]


def expert_totals(value: Any, device: torch.device, local_experts: int) -> torch.Tensor | None:
    if value is None:
        return None
    name = "cumulative_local_expert_recv_stats"
    return checks.tensor(name, value, device, (local_experts,), "[local experts]", torch.int32)


def max_tokens_for(name: str, cap: Any, tokens: int) -> int:
    max_tokens = at_least(name, cap, 1)
    if tokens > max_tokens:
        raise ValueError(
            f"x has {tokens} tokens, but {name} is {max_tokens}; raise it on all ranks, or split x"
        )
    return max_tokens


def leave_out(reason: str, **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            raise ValueError(f"{name} was passed {reason}; leave it out")


def contiguous(name: str, value: Any, device: torch.device) -> torch.Tensor:
    """Of any shape and type. The call may write to it, or read it after it returns."""
    tensor = checks.tensor(name, value, device, (None,) * getattr(value, "ndim", 0), "any")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {list(tensor.stride())}; pass a contiguous tensor")
    return tensor


def contiguous_tensors(name: str, value: Any, device: torch.device) -> list[torch.Tensor]:
    """One such tensor, or several."""
    several = isinstance(value, Iterable) and not isinstance(value, torch.Tensor)
    tensors = [contiguous(name, each, device) for each in (value if several else [value])]
    if not tensors:
        raise ValueError(f"{name} is empty; pass at least one tensor")
    return tensors


def shapes(value: Any) -> tuple[list[tuple[int, ...]], bool]:
    """One shape or several as a list, and whether it was several."""
    if not isinstance(value, (tuple, list)):
        raise ValueError(f"shapes is {value!r}; pass a tuple of sizes, or several such tuples")
    several = len(value) > 0 and isinstance(value[0], (tuple, list))
    listed = value if several else [value]
    return [tuple(at_least("a size in shapes", size, 0) for size in shape) for shape in listed], several
