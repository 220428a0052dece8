"""What a package needs to put another interface on Ferry, as `deep_ep` does. See docs/python.md."""

from . import _checks as checks
from ._arguments import as_matrix
from ._autograd import placeholder_rows
from ._backend import Backend
from ._group import adapt as adapt_group
from ._launch_cache import LaunchCache
from ._long_rows import cut_into_tokens, join_tokens
from ._native import PendingCall, default_timeout, message_bytes_for
from ._ownership import local_experts
from ._replicas import add_from_slots, copy_to_slots
from ._requests import CombineCall, Combined, DispatchCall
from ._results import RouteShape, memory_of, new_route, sources_of, was_flagged
from ._route_copies import copy_route, restore_route
from ._watched import raise_failures, watch

__all__ = [
    "Backend",
    "CombineCall",
    "Combined",
    "DispatchCall",
    "LaunchCache",
    "PendingCall",
    "RouteShape",
    "adapt_group",
    "add_from_slots",
    "as_matrix",
    "checks",
    "copy_route",
    "copy_to_slots",
    "cut_into_tokens",
    "default_timeout",
    "join_tokens",
    "local_experts",
    "memory_of",
    "message_bytes_for",
    "new_route",
    "placeholder_rows",
    "raise_failures",
    "restore_route",
    "sources_of",
    "was_flagged",
    "watch",
]
