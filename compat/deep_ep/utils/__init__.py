"""Where DeepEP 1 kept its events."""

from .event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
