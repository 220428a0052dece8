"""The calls of `EPBuffer` that move experts to and from redundant slots. Each is collective in one node."""

from collections.abc import Sequence
from typing import Any

import torch

from ferry_ep import Exchange
from ferry_ep.backend import Backend, add_from_slots, checks, copy_to_slots

from . import _arguments
from ._arguments import at_least, public_call
from ._bytes import bytes_of
from ._connection import connect
from ._sizes import align
from ._stores import Subgroup, private_store
from .buffers.base import BufferBase
from .utils import EventHandle, EventOverlap

Tensors = torch.Tensor | Sequence[torch.Tensor]


def _words(tensor: torch.Tensor, row_bytes: int) -> torch.Tensor:
    """A view as a matrix of integers, which are wide if possible, since torch selects those faster."""
    dtype = torch.int64 if row_bytes % 8 == 0 and tensor.data_ptr() % 8 == 0 else torch.uint8
    return bytes_of(tensor).view(dtype).view(len(tensor), -1)


class LoadBalancing(BufferBase):
    _node_exchange: Exchange | None = None

    def _connect_node(self, num_bytes: int) -> None:
        """Collective. Nodes may differ in their calls, so each needs an exchange of its own."""
        nodes, rank = self._backend.nodes, self._backend.rank
        if max(nodes) == 0:
            self._node_exchange = self.runtime
            return
        ranks = [each for each, node in enumerate(nodes) if node == nodes[rank]]
        node = Subgroup(private_store(self.group), ranks, rank)
        self._node_exchange = connect(node, num_bytes, self._timeout)[0]

    @public_call
    def lb_get_theoretical_num_sms(self) -> int:
        """What fills the node's link, by Ferry's model."""
        return align(max(2, (self._node_exchange or self._backend).num_sms), 2)

    @public_call
    def lb_prefetch_weights(
        self,
        redundant_expert_weights: Tensors,
        expert_weights: Tensors,
        redundancy_mapping: torch.Tensor,
        num_sms: int = 0,
        previous_event: EventHandle | None = None,
    ) -> EventOverlap:
        """Fills each slot with the weights of its expert. An empty slot stays as it is.

        `redundancy_mapping` is [the node's ranks, slots], with -1 or ids from the node's first expert.
        """
        backend, mapping, sms = self._node_call(redundancy_mapping, num_sms)
        targets = _arguments.contiguous_tensors(
            "redundant_expert_weights", redundant_expert_weights, backend.device
        )
        sources = _arguments.contiguous_tensors("expert_weights", expert_weights, backend.device)
        if len(targets) != len(sources):
            raise ValueError(
                f"expert_weights has {len(sources)} tensors, and redundant_expert_weights {len(targets)}; "
                "pass equally many"
            )
        for target, source in zip(targets, sources, strict=True):
            _check_weights(target, source, mapping.shape[1], sources[0].shape[:1])
        with self._scope(previous_event, True) as scope:
            own = mapping[backend.rank, :, None]
            filled = (own >= 0) & (own < backend.ranks * len(sources[0]))
            for target, source in zip(targets, sources, strict=True):
                if target.numel() > 0:
                    copies = copy_to_slots(backend, bytes_of(source).view(len(source), -1), mapping, sms)
                    slots = _words(target, copies.shape[1])
                    torch.where(filled, copies.view(slots.dtype), slots, out=slots)
            scope.keep((targets, sources, redundancy_mapping), ())
        return scope.event

    @public_call
    def lb_reduce_grads(
        self,
        redundant_expert_grads: torch.Tensor,
        expert_grads: torch.Tensor,
        redundancy_mapping: torch.Tensor,
        num_sms: int = 0,
        previous_event: EventHandle | None = None,
    ) -> EventOverlap:
        """Adds each slot's gradient to its expert's, in a fixed order."""
        backend, mapping, sms = self._node_call(redundancy_mapping, num_sms)
        device, name = backend.device, "redundant_expert_grads"
        checks.tensor(
            "expert_grads", expert_grads, device, (None, None), "[local experts, hidden]", torch.float32
        )
        shape = mapping.shape[1], expert_grads.shape[1]
        checks.tensor(name, redundant_expert_grads, device, shape, "[slots, hidden]", torch.float32)
        with self._scope(previous_event, True) as scope:
            if redundant_expert_grads.numel() > 0 and len(expert_grads) > 0:
                add_from_slots(backend, redundant_expert_grads, expert_grads, mapping, sms)
            scope.keep((redundant_expert_grads, expert_grads, redundancy_mapping), ())
        return scope.event

    def _node_call(self, mapping: Any, num_sms: Any) -> tuple[Backend, torch.Tensor, int]:
        _ = self._backend  # It raises if the buffer was destroyed.
        if self._node_exchange is None:
            raise ValueError(
                "lb_allocation_plan_or_num_bytes is 0; construct the buffer with a plan or a size"
            )
        backend, meaning = self._node_exchange.backend, "[the node's ranks, slots]"
        checks.tensor(
            "redundancy_mapping", mapping, backend.device, (backend.ranks, None), meaning, torch.int32
        )
        return (
            backend,
            mapping,
            self._sms(at_least("num_sms", num_sms, 0) or self.lb_get_theoretical_num_sms()),
        )

    def _release(self) -> None:
        node, self._node_exchange = self._node_exchange, None
        try:
            super()._release()
        finally:
            if node is not None:
                node.close()


def _check_weights(target: torch.Tensor, source: torch.Tensor, slots: int, experts: tuple[int, ...]) -> None:
    if source.shape[:1] != experts or experts in ((), (0,)):
        raise ValueError(
            f"expert_weights has a tensor of shape {list(source.shape)}; start each with the number of local "
            "experts, which is at least 1"
        )
    if target.shape[:1] != (slots,) or target.nbytes != slots * source[0].nbytes:
        raise ValueError(
            f"redundant_expert_weights has a tensor of shape {list(target.shape)} and {target.nbytes} bytes; "
            f"pass {slots} slots of {source[0].nbytes} bytes, as redundancy_mapping and expert_weights have"
        )
