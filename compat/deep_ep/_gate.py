"""Holds a stream until a GEMM on another has signalled all its blocks of rows."""

from typing import Final

import torch

from ferry_ep._group import Group

from ._link import Link

_MOST_SIGNALS: Final = 8192


class Gate:
    """Ferry's combine awaits a signal per expert, so each block is an expert of a one-rank exchange."""

    def __init__(self) -> None:
        self._link = Link(Group(0, 1, lambda mine: [mine]), 0)

    def close(self) -> None:
        self._link.close()

    def wait(self, signals: torch.Tensor, value: int, counts: torch.Tensor, block_rows: int) -> None:
        """`signals` is [experts, blocks]. A block that lies past its expert's count is not awaited."""
        link = self._link
        starts = torch.arange(0, signals.shape[1] * block_rows, block_rows, device=link.device)
        unused = (starts >= counts[:, None]).view(-1, 1)
        for ready, skip in zip(
            signals.view(-1).split(_MOST_SIGNALS), unused.split(_MOST_SIGNALS), strict=True
        ):
            blocks, sms = len(ready), link.sms(1)
            ids = torch.arange(blocks, device=link.device)[:, None].masked_fill(skip, -1)
            rows = torch.zeros(blocks, 4, dtype=torch.float32, device=link.device)
            got = link.dispatch(rows, ids, blocks, "expert", capacity=blocks, num_sms=sms)
            got.route.combine(got.x, ready=ready, ready_value=value, num_sms=sms)
