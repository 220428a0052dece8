"""Checks the places where the back end meets vLLM's internals, and replaces functions there."""

import contextlib
import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Final, TypeVar

import ferry_ep

TESTED_VERSION: Final = "0.36.0"
# vLLM has a closed list of names for back ends, and allows features by name. So Ferry borrows two.
ENGINE_NAME: Final = "nixl_ep"  # It may have micro-batches, fault tolerance and a timeout.
LAYER_NAME: Final = "deepep_v2"  # Its experts take a flat batch whose last rows are unused.

Class = TypeVar("Class", bound=type)


def installed_version() -> str:
    return importlib.metadata.version("vllm")


def moved(what: object) -> ferry_ep.Error:
    return ferry_ep.Error(
        f"FERRY_VLLM is on, but vLLM {installed_version()} differs from what Ferry's back end needs: {what}. "
        f"Install vllm=={TESTED_VERSION}, or unset FERRY_VLLM and use a DeepEP back end on Ferry's deep_ep"
    )


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Explains a module or an attribute that vLLM no longer has."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise moved(error) from error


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
                raise moved(f"{base.__name__}.{name} takes {', '.join(theirs)}")
        if missing := getattr(ours, "__abstractmethods__", None):
            raise moved(f"{base.__name__} asks for {', '.join(sorted(missing))}")
        return ours

    return check
