"""Keeps the arguments of a split call as they were, since a large batch travels in the receive half."""

from typing import Any, Final

import torch

from ._errors import Error

_PUBLIC_NAMES: Final = {"routing": "topk_idx"}
_REMEDY: Final = "To go on, call exclude with no ranks on all ranks"

# An argument's name, tensor and storage, the addresses of those two, and its version if writes are watched.
Held = tuple[str, torch.Tensor, torch.UntypedStorage, int, int, int | None]


def hold(call: Any, watch: bool) -> list[Held]:
    """The storages keep the call's memory alive, whatever becomes of the caller's tensors."""
    # With `ready`, the experts write their rows and their signals while the call is open.
    watch = watch and getattr(call, "ready", None) is None
    held: list[Held] = []
    for name, given in zip(call._fields, call):  # noqa: B905
        if isinstance(given, torch.Tensor):
            storage = given.untyped_storage()
            # An inference tensor counts no writes.
            version = given._version if watch and not given.is_inference() else None
            held.append((name, given, storage, given.data_ptr(), storage.data_ptr(), version))
    return held


def with_aliases(call: Any) -> Any:
    """The call on aliases, which keep their shapes for an allocator that runs in the receive half."""
    return call._make(field.detach() if isinstance(field, torch.Tensor) else field for field in call)


def as_tensors(held: list[Held]) -> list[torch.Tensor]:
    return [torch.empty(0, dtype=torch.uint8, device=each[2].device).set_(each[2]) for each in held]


def check_unchanged(held: list[Held]) -> None:
    """Runs before the receive half, so that no peer gets what was changed."""
    for name, given, storage, address, storage_address, version in held:
        if storage.data_ptr() != storage_address and given.numel() > 0:
            raise Error(
                f"the storage of {_PUBLIC_NAMES.get(name, name)} was resized between the halves of a call, "
                f"so its values are gone; free it only after receive(). {_REMEDY}"
            )
        if version is None or given._version == version:
            continue
        # A slice also counts the writes to the rest of its base. A tensor that was only pointed at other
        # memory has left the old values as they were.
        if (given._base is None or given._base.nbytes == given.nbytes) and given.data_ptr() == address:
            raise Error(
                f"{_PUBLIC_NAMES.get(name, name)} was written between the halves of a call, which could send "
                f"the new values; write to it only after receive(), or pass a copy. {_REMEDY}"
            )
