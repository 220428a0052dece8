"""Where DeepEP 2 keeps its native classes."""

from ._normal import Config
from .utils import EventHandle

__all__ = ["Config", "EventHandle"]
