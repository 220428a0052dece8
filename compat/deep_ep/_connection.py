"""What all the buffers share: a Ferry exchange that takes any shape, and the limit on its SMs."""

import os
from typing import Any, Final

import torch

from ferry_ep import Error, Exchange, window_bytes_for
from ferry_ep.backend import Backend, adapt_group, default_timeout, message_bytes_for, watch

from . import _captures, _first_window, _sizes

# vLLM and SGLang give up after 300 s. Across nodes a wait lasts up to 1.5 timeouts, and must end first.
TIMEOUT_SECONDS: Final = 180.0
# DeepEP's default for `num_gpu_timeout_secs`, and its timeout with `enable_shrink`.
DEEP_EP_TIMEOUT_SECONDS: Final = 100.0
NODE_RANKS: Final = 8  # DeepEP 1 changes the forms of some results above this many ranks.


def node_size_in(variable: str) -> int | None:
    text = os.environ.get(variable)
    if text and not (text.isdecimal() and 0 < int(text) < 1 << 31):
        raise ValueError(f'{variable} is "{text}"; unset it, or use a number of ranks')
    return int(text) if text else None


class Runtime(Exchange):
    """A buffer's exchange, with what callers read of DeepEP's native object."""

    lb_storage: torch.Tensor  # Of an `EPBuffer`.

    def is_available(self) -> bool:
        return not self.backend.closed

    def get_local_device_id(self) -> int:
        return self.backend.device.index or 0

    def get_num_rdma_ranks(self) -> int:
        return -(-self.backend.ranks // NODE_RANKS)

    def get_rdma_rank(self) -> int:
        return self.backend.rank // NODE_RANKS

    def get_root_rdma_rank(self, is_global: bool) -> int:
        return self.backend.rank % NODE_RANKS if is_global else 0


def connect(
    group: Any,
    num_bytes: int,
    timeout: float | None = None,
    batch: _sizes.Shape | None = None,
    widest: _sizes.Shape = _sizes.FIRST_SHAPE,
    **options: Any,
) -> tuple[Runtime, int]:
    """Returns the exchange, and the most SMs that one of its calls may take. `options` are the exchange's.

    The first window holds a call of the `widest` shape, which so can be captured without an earlier call.
    It holds a `batch` of that shape in low-latency mode.
    """
    peers, on_gpu = adapt_group(group), torch.cuda.is_available()
    if on_gpu and torch.cuda.is_current_stream_capturing():
        raise Error(
            "ranks cannot be connected during CUDA graph capture; construct the buffer before the capture"
        )
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device()) if on_gpu else None
    gathered = peers.all_gather((num_bytes, batch, widest, gpu and str(gpu.uuid)))
    sizes, shapes, widths, gpus = zip(*gathered, strict=True)
    first = _sizes.largest([_sizes.FIRST_SHAPE, *widths])
    shape = _sizes.low_latency_shape(shapes)
    least = max(window_bytes_for(peers.size, *each) for each in (first, _sizes.WIDEST_IN_A_NODE))
    window = max(min(max(sizes), _sizes.MAX_BYTES), least)
    exchange = Runtime(
        peers,
        *(shape or first),
        "cuda" if on_gpu else "cpu",
        timeout=default_timeout(TIMEOUT_SECONDS) if timeout is None else timeout,
        grow=True,
        window_bytes=window,
        round_once=shape is not None,
        **options,
    )
    _first_window.remember(exchange.backend, window, message_bytes_for(peers.size, *(shape or first)))
    exchange.backend.set_remedy(
        "The buffer cannot be used again, so restart the job once the cause is mended"
    )
    if not options.get("auto_exclude"):  # With `enable_shrink`, the caller asks for the masks instead.
        watch(exchange)
        _captures.check_before_replays(exchange.backend)
    # A caller's count of SMs is meant for a GPU of its own. On a shared one it could block a peer's GEMM.
    if gpu is None or gpus.count(gpus[peers.rank]) > 1:
        return exchange, exchange.backend.info.max_default_sms
    return exchange, gpu.multi_processor_count


class Connected:
    runtime: Runtime | None
    _max_sms: int

    @property
    def _backend(self) -> Backend:
        if self.runtime is None:
            raise Error("the buffer was destroyed; make a new one")
        return self.runtime.backend

    def _sms(self, requested: int | None) -> int:
        """0 leaves the choice to Ferry."""
        return min(requested or 0, self._max_sms)
