"""The calls of vLLM, in its order and with its keywords. It is not imported."""

import threading

import torch

import deep_ep
from deep_ep import Buffer, ElasticBuffer, HybridEPBuffer
from dropin import assert_ints, layout_of, on_drop_in, world
from dropin_layer import EXPERTS, HIDDEN, LOCAL, MOST, TOPK, Layer
from formats import FP8


def dequantised(data, scales):
    """int32 scales hold an E8M0 byte for each block."""
    if scales.dtype == torch.int32:
        words = torch.empty(scales.shape, dtype=torch.int32, device=scales.device).copy_(scales)
        scales = 2.0 ** (words.view(torch.uint8).float() - 127)
    return data.float() * scales.repeat_interleave(data.shape[-1] // scales.shape[-1], -1)


def halved(x, blocks):
    """As FP8 with E8M0 scales of 2, in column-major words."""
    scales = torch.full((len(x), blocks), 128, dtype=torch.uint8, device=x.device).view(torch.int32)
    return (x / 2).to(FP8), scales.T.contiguous().T


@on_drop_in(2)
def test_vllm_normal_with_two_threads(rank):
    buffer = Buffer(
        group=world(),
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=1 << 30,
        low_latency_mode=False,
        num_qps_per_rank=10,
        explicitly_destroy=True,
    )
    assert rank.provider or buffer.runtime.window_bytes < 132 << 20
    Buffer.set_num_sms(4)
    turns, results = [threading.Semaphore(1), threading.Semaphore(0)], {}

    def micro_batch(index, layer):
        if rank.on_gpu:
            torch.cuda.set_device(rank.device)
        with torch.inference_mode():
            assert turns[index].acquire(timeout=30)
            flags = {
                "previous_event": buffer.capture(),
                "async_finish": index == 0,
                "allocate_on_comm_stream": False,
            }
            layout, _ = layout_of(buffer, layer.ids, EXPERTS, **(flags | {"async_finish": False}))
            rows, ids, weights, _, handle, event = buffer.dispatch(
                x=layer.x,
                handle=None,
                **layout,
                topk_idx=layer.ids,
                topk_weights=layer.weights,
                expert_alignment=1,
                config=Buffer.get_dispatch_config(2),
                **flags,
            )
            turns[1 - index].release()
            assert turns[index].acquire(timeout=30)
            if event.event is not None:
                event.current_stream_wait()
            y = layer.by_token(rows, ids, weights)
            flags["previous_event"] = buffer.capture()
            results[index], _, event = buffer.combine(
                x=y, handle=handle, topk_weights=None, config=Buffer.get_combine_config(2), **flags
            )
            if event.event is not None:
                event.current_stream_wait()
            turns[1 - index].release()

    layers = [Layer(rank), Layer(rank, (0, 9), seed=1)]
    threads = [threading.Thread(target=micro_batch, args=each) for each in enumerate(layers)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for index, layer in enumerate(layers):
        layer.check(results[index])
    buffer.destroy()


@on_drop_in(2)
def test_vllm_low_latency_with_recovery(rank):
    size = Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=MOST, hidden=HIDDEN, num_ranks=2, num_experts=EXPERTS
    )
    buffer = Buffer(
        group=world(),
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=size,
        low_latency_mode=True,
        num_qps_per_rank=LOCAL,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=True,
    )
    layer, hooked = Layer(rank), {"async_finish": False, "return_recv_hook": True}
    for ue8m0 in (False, True):
        with torch.inference_mode():
            rows, _, handle, _, hook = buffer.low_latency_dispatch(
                layer.x, layer.ids, MOST, EXPERTS, use_fp8=True, round_scale=ue8m0, use_ue8m0=ue8m0, **hooked
            )
            hook()
            y, out = layer.masked(dequantised(*rows)), torch.empty_like(layer.x)
            buffer.low_latency_combine(
                y, layer.ids, layer.weights, handle, zero_copy=False, out=out, **hooked
            )[2]()
        layer.check(out, 0.06)

        status = torch.ones(2, dtype=torch.int32, device=rank.device)
        buffer.low_latency_query_mask_buffer(status)
        assert_ints(status, [0, 0])
        assert len(buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()) == size
        buffer.low_latency_clean_mask_buffer()
    buffer.destroy()


@on_drop_in(2)
def test_vllm_elastic(rank):
    buffer = ElasticBuffer(
        group=world(),
        num_max_tokens_per_rank=MOST,
        hidden=HIDDEN,
        num_topk=TOPK,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        prefer_overlap_with_compute=False,
        allow_multiple_reduction=False,
        explicitly_destroy=True,
    )
    sms = buffer.get_theoretical_num_sms(num_experts=EXPERTS, num_topk=TOPK)
    assert sms >= 4
    assert sms % 2 == 0
    for tokens, most in (((11, 5), None), ((1, 0), 1), ((3, 4), 4)):
        layer, prefill = Layer(rank, tokens), most is None
        rows, ids, weights, handle, event = buffer.dispatch(
            x=halved(layer.x, HIDDEN // 32),
            topk_idx=layer.ids,
            topk_weights=layer.weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=most,
            do_expand=prefill,
            do_cpu_sync=prefill,
            async_with_compute_stream=False,
        )
        assert event.event is None
        if prefill:
            ends = torch.tensor(handle.num_recv_tokens_per_expert_list).cumsum(0)
            y = layer.by_expert(dequantised(*rows), ends, weights)
        else:
            used = (
                torch.arange(2 * most, device=rank.device) < handle.psum_num_recv_tokens_per_scaleup_rank[-1]
            )
            y = layer.by_token(dequantised(*rows), ids.where(used[:, None], -1), weights)
        layer.check(buffer.combine(x=y, handle=handle, num_sms=sms, allocate_on_comm_stream=True)[0], 0.06)
    buffer.destroy()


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
