"""Keeps vLLM's scratch memory small.

The experts ask for scratch for every row that can arrive, so it is most of what a back end costs in memory.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.v1.worker import workspace

from . import _seams


@functools.cache
def install() -> None:
    _seams.replace(workspace, "WorkspaceManager", SharedScratch)
    _seams.wrap(TritonExperts, "workspace_shapes", _only_what_triton_uses)


@_seams.overriding(
    "_get_workspace_id", "reserve_ubatch_workspaces", "get_persistent_resource", "get_retained"
)
class SharedScratch(workspace.WorkspaceManager):
    """One scratch for all micro-batches, where vLLM would give each enough for a whole step.

    They compute on one stream, and take turns only during a dispatch or a combine. The experts overwrite the
    scratch in between, so no other layer can count on it across a turn. That leaves their output, which a
    combine reads during the other's turn: `allocate_fused_expert_output` puts it elsewhere.
    """

    def _get_workspace_id(self) -> int:
        return int(super()._get_workspace_id() % self._num_lanes)  # That of the first micro-batch.

    def reserve_ubatch_workspaces(self, *, lane: int) -> None:
        """The later micro-batches need none of their own."""

    def get_persistent_resource(self, key: Hashable, factory: Callable[[], Any]) -> Any:
        return super().get_persistent_resource(self._of_this_micro_batch(key), factory)

    def get_retained(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        return super().get_retained(self._of_this_micro_batch(key), shape, dtype)

    def _of_this_micro_batch(self, key: Hashable) -> Hashable:
        """What a layer keeps under a key must outlast a turn, so it is not shared."""
        return super()._get_workspace_id(), key


def _only_what_triton_uses(shapes: Callable[..., Any], experts: Any, *args: Any) -> Any:
    """vLLM gives the first buffer rows of the hidden size, but it takes only the activation's output."""
    first, *others = shapes(experts, *args)
    if type(experts) is TritonExperts:  # A subclass may put more there.
        rows, width, _, topk, *_, activation = args
        first = rows, topk, experts.adjust_N_for_activation(width, activation)
    return first, *others
