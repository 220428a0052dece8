"""DeepEP 2's `ElasticBuffer`."""

import functools
from typing import Any, Final, NoReturn

import torch

from .._arguments import MaybeTensor, Rows, public_call
from .._ep_base import Combined, EPBase
from .._ep_handle import EPHandle
from ..utils import EventHandle

__all__ = ["EPHandle", "ElasticBuffer"]


_EXTRAS: Final = """
    get_engram_storage_size_hint engram_write engram_fetch
    get_pp_buffer_size_hint pp_set_config pp_send pp_recv
    get_agrs_num_max_session_bytes get_agrs_buffer_size_hint agrs_set_config agrs_get_inplace_tensor
    create_agrs_session destroy_agrs_session agrs_new_session all_gather
"""


def _refuse(name: str, /, *arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(
        f"{name} is one of DeepEP's Engram, PP and AGRS extras, which Ferry lacks; use torch.distributed"
    )


class ElasticBuffer(EPBase):
    barrier = public_call(EPBase._barrier)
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
        return self._combine(scope, x, handle, topk_weights, bias, num_sms)


for _name in _EXTRAS.split():
    setattr(ElasticBuffer, _name, staticmethod(functools.partial(_refuse, _name)))
