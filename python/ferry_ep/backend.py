"""What a package needs to put another interface on Ferry, as `deep_ep` does. See docs/python.md."""

from . import _checks as checks
from ._arguments import as_matrix
from ._autograd import placeholder_rows
from ._backend import Backend
from ._group import adapt as adapt_group
from ._launch import PendingCall
from ._launch_cache import LaunchCache
from ._native import default_timeout
from ._ownership import local_experts
from ._requests import CombineCall, Combined, DispatchCall
from ._results import RouteShape, memory_of, new_route, sources_of, was_flagged
from ._route_copies import copy_route, restore_route

__all__ = [
    "Backend",
    "CombineCall",
    "Combined",
    "DispatchCall",
    "LaunchCache",
    "PendingCall",
    "RouteShape",
    "adapt_group",
    "as_matrix",
    "checks",
    "copy_route",
    "default_timeout",
    "local_experts",
    "memory_of",
    "new_route",
    "placeholder_rows",
    "restore_route",
    "sources_of",
    "was_flagged",
]
