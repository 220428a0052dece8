"""Tickets, with which a new process makes the same `Exchange` as a group that is running already."""

import datetime
import inspect
import json
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Final

import torch

from . import _checks, _native
from ._errors import Error
from ._group import Group

# The other arguments of `Exchange` travel in the ticket's note.
_NOT_IN_THE_NOTE: Final = ("self", "group", "device", "timeout", "max_ranks")


class Ticket(str):
    """A string that stays out of a traceback's variables, and out of the text of a list or a dataclass."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<a Ferry ticket>"


def shared_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _NOT_IN_THE_NOTE}


def invite(native: _native.Exchange, rank: Any, arguments: dict[str, Any], all_have_pools: bool) -> Ticket:
    note = json.dumps([arguments, all_have_pools], default=operator.index, separators=(",", ":"))
    return Ticket(native.invite(_checks.integer("rank", rank, bits=31), note))


@dataclass(frozen=True, kw_only=True)
class Invited(Group):
    """Stands for the group in a new process."""

    ticket: Ticket = field(repr=False)
    wait: bool
    wait_seconds: float | None
    all_have_pools: bool = False  # Whether each rank of the group has a direct pool.

    def connect(self, all_gather: Callable[[bytes], list[bytes]], config: _native.Config) -> _native.Exchange:
        return _native.Exchange.join(self.ticket, config.device, self.wait, self.wait_seconds)


def arguments_to_join(
    constructor: Callable[..., Any],
    ticket: Any,
    device: Any,
    wait: Any,
    timeout: float | datetime.timedelta | None,
) -> dict[str, Any]:
    """Returns the arguments for the `constructor` of `Exchange`."""
    if not isinstance(ticket, str):
        raise ValueError(f"ticket is a {type(ticket).__name__}; pass the string that invite returned")
    ticket = Ticket(ticket.encode("ascii", "replace").decode())
    invitation = _native.read_ticket(ticket)
    config = invitation.config
    group = Invited(
        invitation.rank,
        config.max_ranks,
        lambda mine: [mine],
        ticket=ticket,
        wait=_checks.flag("wait", wait),
        wait_seconds=None if timeout is None else _checks.seconds("timeout", timeout),
    )
    device = _checks.device(config.device if device is None else device)
    # The constructor would find this out only after the members had included this rank.
    if device.type == config.device == "cuda" and not torch.cuda.is_available():
        raise Error("the group runs on GPUs, but this torch cannot use one; install its CUDA build")
    try:
        shared, all_have_pools = json.loads(invitation.note)
        group = replace(group, all_have_pools=all_have_pools)
        own = {"group": group, "device": device, "timeout": config.timeout_seconds}
        return inspect.signature(constructor).bind(**own, **shared).arguments
    except (TypeError, ValueError):
        raise ValueError(
            "ticket is from a C++ program or another version of ferry_ep; run the same in the new process as "
            "in the group"
        ) from None
