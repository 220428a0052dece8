"""What the calls of prefill and of decode have in common."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Final

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.utils import DeepEPMode, DispatcherOutputDtype, get_deepep_output_dtype

import ferry_ep

from ._connection import Shape

# On a GPU, SGLang takes INT8 to mean FP8.
FP8_TYPES: Final = DispatcherOutputDtype.FP8, DispatcherOutputDtype.INT8
Receive = Callable[[], Any]


class Mode(abc.ABC):
    """One layer's calls in one of SGLang's two modes. Each starts a call, and returns what finishes it.

    `overlap` says that other work is queued between the two.
    """

    # SGLang's `get_deepep_output_dtype` reads this, `runner_backend` and `quant_config`.
    dispatch_mode: ClassVar[DeepEPMode]
    _route: ferry_ep.Route

    def __init__(self, shape: Shape, runner_backend: Any) -> None:
        self._shape, self.runner_backend = shape, runner_backend
        self.set_quant_config({})

    def set_quant_config(self, quant_config: dict[str, Any]) -> None:
        self.quant_config = quant_config
        self._dtype = get_deepep_output_dtype(self)

    def _fp8(self, scale_layout: str) -> dict[str, Any]:
        """The options of a dispatch to FP8. The layout is that of FP32 scales, if the experts take those."""
        takes_fp32 = self.runner_backend is not None and self.runner_backend.is_humming()
        if deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 and not takes_fp32:
            return {"quantize": "fp8_pow2", "scale_layout": "packed"}
        return {"quantize": "fp8", "scale_layout": scale_layout}

    @abc.abstractmethod
    def dispatch(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, overlap: bool) -> Receive:
        """Its result is what SGLang's runners take in this mode."""

    @abc.abstractmethod
    def combine(self, y: torch.Tensor, weights: torch.Tensor, overlap: bool) -> Receive:
        """For the last dispatch."""
