"""Expert-parallel layers, and what training them needs."""

from ._averaging import average_gradients
from ._clipping import clip_grad_norm_
from ._experts import Experts, fixed_capacity
from ._moe import MoE, Routing
from ._recomputation import EXCHANGE_OPS, keep_exchange_results
from ._transformers import shard_experts

__all__ = [
    "EXCHANGE_OPS",
    "Experts",
    "MoE",
    "Routing",
    "average_gradients",
    "clip_grad_norm_",
    "fixed_capacity",
    "keep_exchange_results",
    "shard_experts",
]
