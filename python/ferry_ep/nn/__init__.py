"""Expert-parallel layers, and expert parallelism for Hugging Face models."""

from ._experts import Experts, fixed_capacity
from ._moe import MoE
from ._training import average_gradients
from ._transformers import shard_experts

__all__ = ["Experts", "MoE", "average_gradients", "fixed_capacity", "shard_experts"]
