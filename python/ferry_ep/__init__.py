"""Expert-parallel dispatch and combine for Mixture-of-Experts models."""

from ._errors import Error, PeerError
from ._exchange import Exchange, window_bytes_for
from ._native import built_with_cuda
from ._pending import Pending
from ._recovery import Recovery
from ._results import Dispatched, Route

__all__ = [
    "Dispatched",
    "Error",
    "Exchange",
    "PeerError",
    "Pending",
    "Recovery",
    "Route",
    "built_with_cuda",
    "window_bytes_for",
]
