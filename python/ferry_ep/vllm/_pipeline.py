"""Tells the later stages of a pipeline that the all-to-all of an earlier one has failed.

Each stage has its own exchange, and only the last one's results are checked. A stage's host does not wait for
its step, so the news travels with the hidden states: their first value becomes a NaN with all bits set,
which a GPU's arithmetic does not make.
"""

from typing import Final

import torch
from torch import Tensor

import ferry_ep

from .._engines import OtherStages

_INTEGERS: Final = {2: torch.int16, 4: torch.int32}
_ALL_BITS: Final = -1


def _first_value(tensors: dict[str, Tensor]) -> Tensor:
    tensor = tensors[min(name for name, each in tensors.items() if _can_carry_the_mark(each))]
    return tensor[(slice(1),) * tensor.dim()].view(_INTEGERS[tensor.itemsize])


def _can_carry_the_mark(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize in _INTEGERS


class EarlierStages(OtherStages):
    def mark(self, outputs: dict[str, Tensor], this_stage_failed: Tensor) -> None:
        _first_value(outputs).masked_fill_(self.flag | this_stage_failed, _ALL_BITS)

    def take_mark(self, inputs: dict[str, Tensor]) -> None:
        first = _first_value(inputs)
        self.note((first == _ALL_BITS).any())
        # An engine that is to recover must not get NaN into its KV cache.
        first.masked_fill_(self.flag, 0)

    def raise_failure(self) -> None:
        if self.failed:
            raise ferry_ep.Error("the all-to-all of an earlier pipeline stage has failed; see its log")
