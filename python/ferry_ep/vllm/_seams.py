"""Checks the places where the back end meets vLLM's internals, and replaces functions there."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Final, TypeVar

from .._engines import Engine

VLLM: Final = Engine("vLLM", "0.36.0")
# vLLM has a closed list of names for back ends, and allows features by name. So Ferry borrows two.
ENGINE_NAME: Final = "nixl_ep"  # It may have micro-batches, fault tolerance and a timeout.
LAYER_NAME: Final = "deepep_v2"  # Its experts take a flat batch whose last rows are unused.

Class = TypeVar("Class", bound=type)


def replace(owner: Any, name: str, value: object) -> None:
    """Like `setattr`, but the attribute must exist, since vLLM would never read a new one."""
    getattr(owner, name)
    setattr(owner, name, value)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function by `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if static else wrapped)


def overriding(*names: str) -> Callable[[Class], Class]:
    """Checks that vLLM's base class has these methods, with the same parameters, and asks for no others."""

    def check(ours: Class) -> Class:
        (base,) = ours.__bases__
        for name in names:
            theirs = list(inspect.signature(getattr(base, name)).parameters)
            if theirs != list(inspect.signature(getattr(ours, name)).parameters):
                raise VLLM.moved(f"{base.__name__}.{name} takes {', '.join(theirs)}")
        if missing := getattr(ours, "__abstractmethods__", None):
            raise VLLM.moved(f"{base.__name__} asks for {', '.join(sorted(missing))}")
        return ours

    return check
