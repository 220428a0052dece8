"""Where Hybrid-EP keeps its native classes. Megatron reads the config's fields to learn what is supported."""

from deep_ep import HybridEpConfigInstance

__all__ = ["HybridEpConfigInstance"]
