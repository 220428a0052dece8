"""Where DeepEP 1 kept `Buffer`."""

from .buffers.legacy import Buffer

__all__ = ["Buffer"]
