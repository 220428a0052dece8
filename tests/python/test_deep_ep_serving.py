"""What engines need of the drop-in beyond its calls. tests/vllm and test_sglang.py run the engines."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry_ep
from deep_ep import Buffer, HybridEPBuffer, _captures
from dropin import layout_of, on_drop_in, replayable, world
from dropin_layer import EXPERTS, HIDDEN, LOCAL, MOST, Layer
from ferry_ep._group import Group


@on_drop_in(2, across=False)
def test_a_replay_raises_an_earlier_failure(rank):
    """Decode makes no other call, and would sample from NaN for ever."""
    with mock.patch.dict(os.environ, FERRY_TIMEOUT="2"):
        buffer, layer = Buffer(world(), low_latency_mode=True), Layer(rank)

    def call():
        buffer.low_latency_dispatch(layer.x, layer.ids, MOST, EXPERTS, use_fp8=False)

    class Graph:  # Stands for torch's on CPU.
        def capture_end(self): ...
        def replay(self): ...

    _captures._wrap(Graph)
    dist.barrier()
    replay = replayable(rank, call) if rank.on_gpu else Graph().replay
    dist.barrier()
    replay()
    if rank.index == 0:
        if rank.on_gpu:
            replay()
            rank.wait_for_device()
        else:
            with pytest.raises(ferry_ep.PeerError):
                call()
        with pytest.raises(ferry_ep.PeerError, match=r"rank 1 did not answer.* slow\. The buffer .* restart"):
            replay()
    dist.barrier()
    with contextlib.suppress(ferry_ep.PeerError):
        buffer.runtime.close()
    Graph().replay()


@pytest.mark.parametrize("nvl_bytes", [0, 1 << 20])
@on_drop_in(1)
def test_a_low_latency_buffer_says_if_it_serves_large_batches_too(rank, nvl_bytes):
    size = Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, 1, EXPERTS)
    with mock.patch.object(Group, "connect", autospec=True, side_effect=Group.connect) as connect:
        Buffer(world(), nvl_bytes, size, low_latency_mode=True)
    assert connect.call_args.args[2].large_batches == (nvl_bytes > 0)


@on_drop_in(2, across=False)
def test_default_device_and_dtype_change_nothing(rank):
    layer = Layer(rank)
    torch.set_default_dtype(torch.bfloat16)
    try:
        # On CPU, "meta" exposes a tensor that was made on the default device.
        with torch.device(rank.device if rank.on_gpu else "meta"), torch.inference_mode():
            x, ids, weights = (each.clone() for each in (layer.x, layer.ids, layer.weights))
            buffer = Buffer(world(), enable_shrink=True)
            layout, _ = layout_of(buffer, ids, EXPERTS)
            got = buffer.dispatch(x, topk_idx=ids, topk_weights=weights, **layout)
            outs = [buffer.combine(layer.by_token(*got[:3]), got[4])[0]]
            buffer.clean_low_latency_buffer(MOST, HIDDEN, EXPERTS)
            got = buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False)
            outs.append(buffer.low_latency_combine(layer.masked(got[0]), ids, weights, got[2])[0])

            buffer = deep_ep.ElasticBuffer(world(), num_max_tokens_per_rank=MOST, hidden=HIDDEN)
            got = buffer.dispatch(x, ids, weights, num_experts=EXPERTS, do_expand=True)
            y = layer.by_expert(got[0], got[3].psum_num_recv_tokens_per_expert, got[2])
            outs.append(buffer.combine(y, got[3])[0])
            assert got[3].recv_src_metadata.device == rank.device

            buffer = HybridEPBuffer(world(), HIDDEN, MOST, LOCAL)
            got = buffer.dispatch_with_permute(
                hidden=x, topk_idx=ids, topk_weights=weights, num_of_experts=EXPERTS
            )
            y = layer.by_expert(got[0], got[3].cumsum(0), got[1])
            outs.append(buffer.combine_with_unpermute(hidden=y, handle=got[4])[0])
    finally:
        torch.set_default_dtype(torch.float32)
    for out in outs:
        layer.check(out)
