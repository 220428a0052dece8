"""Activation checkpointing: keeping the results of the exchange, and counting a pass only once."""

from typing import Any, Final

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

EXCHANGE_OPS: Final = tuple(
    getattr(torch.ops.ferry, name).default
    for name in ("dispatch", "combine", "send_dispatch", "send_combine", "balance")
)
"""What a policy of selective activation checkpointing must save, for recomputation to send nothing."""


def keep_exchange_results() -> Any:
    """The `context_fn` of a `torch.utils.checkpoint` that recomputes all but dispatch and combine."""
    return create_selective_checkpoint_contexts(list(EXCHANGE_OPS))


def count(total: torch.Tensor, rows: torch.Tensor) -> None:
    """Adds `rows` to `total`, unless the backward pass is recomputing the layer."""
    (_traced_count if torch.compiler.is_compiling() else _count)(total, rows)


def _count(total: torch.Tensor, rows: torch.Tensor) -> None:
    # Selective checkpointing needs both passes to run the same operations, so the second adds zeros.
    total.add_(rows, alpha=int(torch._C._current_graph_task_id() == -1))


# An op, as compiled code must ask on each run whether it is a recomputation.
_traced_count: Final = torch.library.custom_op("ferry::count", _count, mutates_args=("total",))
