"""Where DeepEP 1 kept its native classes."""

from deep_ep import Config, EventHandle

__all__ = ["Config", "EventHandle"]
