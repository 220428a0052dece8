"""Expert-parallel dispatch and combine for Mixture-of-Experts models."""

from ._calls import Dispatched, Route
from ._errors import Error, PeerError
from ._exchange import Exchange, window_bytes_for
from ._native import built_with_cuda

__all__ = ["Dispatched", "Error", "Exchange", "PeerError", "Route", "built_with_cuda", "window_bytes_for"]
