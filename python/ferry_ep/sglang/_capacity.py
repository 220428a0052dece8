"""How many rows a decode step can bring to one expert. No token picks an expert twice."""

from collections.abc import Callable
from typing import Any, Final

import torch.distributed as dist
from sglang.srt.layers.dp_attention import get_dp_global_num_tokens
from sglang.srt.runtime_context import get_forward, get_parallel

from ._connection import max_decode_tokens

_BLOCK_ROWS: Final = 128  # The masked GEMMs write whole blocks, which must not reach the next expert's rows.
_before_split: list[int] | None = None


def keep_batch_sizes(run_micro_batches: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Two-batch overlap forgets the ranks' batch sizes, which still bound those of the micro-batches."""
    global _before_split
    _before_split = get_dp_global_num_tokens()
    try:
        return run_micro_batches(*args, **kwargs)
    finally:
        _before_split = None


def _tokens_of_all_ranks(group: dist.ProcessGroup, tokens: int) -> int | None:
    """An upper bound, where SGLang knows one. There all ranks also replay graphs of the same size."""
    parallel, ranks = get_parallel(), group.size()
    if group is not parallel.tp_group.device_group or parallel.attn_cp_size > 1:
        return None
    if parallel.attn_dp_size == 1:  # Each rank has the one batch, or an even share of it.
        return ranks * (tokens + 1) - 1
    batches = get_dp_global_num_tokens() or _before_split or []
    if len(batches) != parallel.attn_dp_size or tokens > max(batches):
        return None
    copies: int = 1 if get_forward().moe_input_attn_tp_sliced else parallel.attn_tp_size
    return sum(batches) * copies


def capacity(group: dist.ProcessGroup, tokens: int) -> int:
    """For a step in which this rank has `tokens`."""
    rows = _tokens_of_all_ranks(group, tokens)
    if rows is None:
        if tokens > (most := max_decode_tokens()):
            raise ValueError(
                f"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK is {most}, but this rank has {tokens} "
                "tokens and SGLang does not tell it the others'; raise that variable, or use smaller batches"
            )
        rows = group.size() * most
    return max(1, -(-rows // _BLOCK_ROWS)) * _BLOCK_ROWS
