"""DeepEP 2's `ElasticBuffer`."""

import torch

from .._agrs import AllGatherSessions
from .._arguments import MaybeTensor, Rows, public_call
from .._engram import EngramCalls
from .._ep_base import Combined, EPBase
from .._ep_handle import EPHandle
from .._pipeline import PipelineCalls
from ..utils import EventHandle

__all__ = ["EPHandle", "ElasticBuffer"]


class ElasticBuffer(EPBase, EngramCalls, PipelineCalls, AllGatherSessions):
    barrier = public_call(EPBase._barrier)  # type: ignore[arg-type]
    dispatch = public_call(EPBase._dispatch)

    @public_call
    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: MaybeTensor = None,
        bias: Rows | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Combined:
        """Returns the plain sum of each token's rows, each top-k weight from its expert, and an event."""
        scope = self._scope(
            previous_event, async_with_compute_stream, allocate_on_comm_stream, previous_event_before_epilogue
        )
        has_epilogue = previous_event_before_epilogue is not None
        with scope:
            finish = self._start_combine(x, handle, topk_weights, bias, num_sms, has_epilogue)
            scope.begin_epilogue()
            sums = finish()
            scope.keep((x, topk_weights, bias), sums)
        return *sums, scope.event
