"""Keeps the arguments of a split call as they were, since a large batch travels in the receive half."""

from typing import Any, NamedTuple, TypeVar

import torch

from ._errors import Error
from ._requests import CombineCall, DispatchCall

Call = TypeVar("Call", DispatchCall, CombineCall)
# A plan is no data, and the signals in `ready` are meant to change.
_UNWATCHED = ("plan", "ready")
_PUBLIC_NAMES = {"routing": "topk_idx"}
_RECOVERY = "To go on, call exclude with no ranks on all ranks"


class Input(NamedTuple):
    name: str
    given: torch.Tensor
    alias: torch.Tensor
    address: int
    version: int | None


def hold(call: Call) -> tuple[Call, list[Input]]:
    """The call on aliases, which keep their memory and shape whatever becomes of the caller's tensors."""
    fields: list[Any] = list(call)
    inputs = []
    # With `ready`, the experts write their rows while the call is open.
    written_later = getattr(call, "ready", None) is not None
    for index, given in enumerate(call):
        if isinstance(given, torch.Tensor):
            alias = fields[index] = given.detach()
            # A slice also counts the writes to the rest of its base, and an inference tensor counts none.
            whole = given._base is None or given._base.nbytes == given.nbytes
            counts = whole and not given.is_inference() and not written_later
            if (name := call._fields[index]) not in _UNWATCHED:
                version = given._version if counts else None
                inputs.append(Input(_PUBLIC_NAMES.get(name, name), given, alias, alias.data_ptr(), version))
    return type(call)(*fields), inputs


def check(inputs: list[Input]) -> None:
    """Before the receive half, so that no peer gets what was changed."""
    for each in inputs:
        storage = each.alias.untyped_storage()
        if each.alias.numel() > 0 and (storage.nbytes() == 0 or each.alias.data_ptr() != each.address):
            raise Error(
                f"the storage of {each.name} was resized between the halves of a call, so its values are "
                f"gone; free it only after receive(). {_RECOVERY}"
            )
        # A tensor that was only pointed at other memory has left the old values as they were.
        changed = each.version is not None and each.given._version != each.version
        if changed and each.given.data_ptr() == each.address:
            raise Error(
                f"{each.name} was written between the halves of a call, which could send the new values; "
                f"write to it only after receive(), or pass a copy. {_RECOVERY}"
            )
