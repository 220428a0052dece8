"""The calls that each framework makes, in its order and with its keywords, around experts that scale rows.

These stand in for the frameworks, which are not imported.
"""

import inspect
import threading

import pytest
import torch

import deep_ep
from deep_ep import Buffer, Config, ElasticBuffer, HybridEPBuffer
from deep_ep.hybrid_ep_buffer import indices_to_map
from deep_ep.utils import EventHandle, EventOverlap
from dropin import Work, assert_ints, layout_of, on_drop_in, world
from formats import FP8

EXPERTS, LOCAL, HIDDEN, TOPK, MOST = 8, 4, 512, 3, 16


class Layer:
    """Expert e multiplies by e + 1."""

    def __init__(self, rank, tokens=(11, 5), seed=0):
        self.x, self.ids, self.weights = Work(list(tokens), EXPERTS, HIDDEN, TOPK, seed=seed).arguments(rank)
        self.gains = torch.arange(1.0, LOCAL + 1, device=rank.device) + rank.index * LOCAL

    def by_token(self, rows, local_ids, weights):
        factors = (self.gains[local_ids.clamp(0, LOCAL - 1)] * weights).where(local_ids >= 0, 0)
        return (rows * factors.sum(1, keepdim=True)).bfloat16()

    def by_expert(self, rows, ends, weights):
        owners = torch.searchsorted(
            ends.to(rows.device).long(), torch.arange(len(rows), device=rows.device), right=True
        )
        return (rows * (self.gains[owners.clamp(max=LOCAL - 1)] * weights)[:, None]).bfloat16()

    def masked(self, rows):
        return (rows * self.gains[:, None, None]).bfloat16()

    def dense(self):
        return self.x * ((self.ids + 1) * self.weights).sum(1, keepdim=True)

    def check(self, out, tolerance=0.02):
        assert_near(out, self.dense(), tolerance)

    def check_gradients(self, out):
        got, want = (torch.autograd.grad(each.sum(), (self.x, self.weights)) for each in (out, self.dense()))
        self.check(out)
        for mine, theirs in zip(got, want, strict=True):
            assert_near(mine, theirs, 0.02)

    def trainable(self):
        self.x.requires_grad_()
        self.weights.requires_grad_()
        return self


def assert_near(got, want, tolerance):
    assert got.shape == want.shape
    assert (got.float() - want).norm() <= tolerance * want.float().norm()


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


class Paired(torch.autograd.Function):
    """`there` and `back` each map (rows, weights) to (rows, weights)."""

    @staticmethod
    def forward(ctx, there, back, rows, weights):
        ctx.back = back
        return there(rows, weights)

    @staticmethod
    def backward(ctx, rows, weights):
        return None, None, *ctx.back(rows.contiguous(), None if weights is None else weights.float())


def train(layer, dispatch, experts, combine, repeat, x_weights=None):
    """`dispatch` keeps what the others need. Its gradient is a combine, and a combine's is a repeat."""
    rows, weights = Paired.apply(
        dispatch, combine, layer.x, layer.weights if x_weights is None else x_weights
    )
    out, _ = Paired.apply(combine, lambda grad, _: (repeat(grad), None), experts(rows, weights), None)
    layer.check_gradients(out)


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
    assert buffer.runtime._exchanges[0].native.window_bytes() < 256 << 20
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


@on_drop_in(2)
def test_sglang_switches_modes_on_one_buffer(rank):
    config = Config(**{"num_sms": Buffer.num_sms, "num_max_nvl_chunked_send_tokens": 8})
    nvl, rdma = (
        config.get_nvl_buffer_size_hint(HIDDEN * 2, 2),
        config.get_rdma_buffer_size_hint(HIDDEN * 2, 2),
    )
    rdma = max(rdma, Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, 2, EXPERTS))
    buffer = Buffer(
        world(), nvl, rdma, low_latency_mode=True, num_qps_per_rank=4, allow_mnnvl=True, use_fabric=False
    )
    assert (buffer.low_latency_mode, buffer.group_size) == (True, 2)
    layer = Layer(rank)
    for hooked in (True, False):
        x, flags = halved(layer.x, HIDDEN // 128), {"async_finish": True, "allocate_on_comm_stream": True}
        layout, event = layout_of(buffer, layer.ids, EXPERTS, previous_event=Buffer.capture(), **flags)
        rows, ids, weights, counts, handle, event = buffer.dispatch(
            x,
            topk_idx=layer.ids,
            topk_weights=layer.weights,
            **layout,
            previous_event=event,
            **flags,
            expert_alignment=128,
            config=config,
        )
        event.current_stream_wait()
        assert counts == [128] * LOCAL
        y = layer.by_token(dequantised(*rows), ids, weights)
        out, _, event = buffer.combine(y, handle, previous_event=Buffer.capture(), config=config, **flags)
        event.current_stream_wait()
        layer.check(out, 0.06)

        buffer.clean_low_latency_buffer(MOST, HIDDEN, EXPERTS)
        flags = {"async_finish": not hooked, "return_recv_hook": hooked}
        rows, _, handle, event, hook = buffer.low_latency_dispatch(layer.x, layer.ids, MOST, EXPERTS, **flags)
        hook() if hooked else event.current_stream_wait()
        y = layer.masked(dequantised(*rows))
        out, event, hook = buffer.low_latency_combine(
            x=y, topk_idx=layer.ids, topk_weights=layer.weights, handle=handle, **flags
        )
        hook() if hooked else event.current_stream_wait()
        layer.check(out, 0.06)


@on_drop_in(2)
def test_sglang_and_torchtitan_elastic_inference(rank):
    buffer = ElasticBuffer(
        world(),
        num_max_tokens_per_rank=MOST,
        hidden=HIDDEN,
        num_topk=TOPK,
        allow_hybrid_mode=True,
        sl_idx=0,
        prefer_overlap_with_compute=False,
    )
    assert buffer.num_bytes % (2 << 20) == 0
    layer, sms = Layer(rank), buffer.get_theoretical_num_sms(EXPERTS, TOPK)
    tuning = {
        "num_sms": sms,
        "num_qps": buffer.get_theoretical_num_qps(sms),
        "async_with_compute_stream": True,
    }
    assert 0 < tuning["num_qps"] <= buffer.num_allocated_qps
    for decode in (True, False):
        rows, ids, weights, handle, event = buffer.dispatch(
            halved(layer.x, HIDDEN // 128),
            topk_idx=layer.ids,
            topk_weights=layer.weights,
            num_experts=EXPERTS,
            expert_alignment=8,
            do_expand=decode,
            do_cpu_sync=not decode,
            use_tma_aligned_col_major_sf=True,
            **tuning,
        )
        ends = handle.psum_num_recv_tokens_per_expert
        event.current_stream_wait()
        rows = dequantised(*rows)
        y = layer.by_expert(rows, ends, weights) if decode else layer.by_token(rows, ids, weights)
        out, _, event = buffer.combine(y, handle, **tuning)
        event.current_stream_wait()
        layer.check(out, 0.06)


@on_drop_in(2)
def test_megatron_deepep_trains(rank):
    configs = (Buffer.get_dispatch_config(2), Buffer.get_combine_config(2))
    nvl = max(config.get_nvl_buffer_size_hint(HIDDEN * 2, 2) for config in configs)
    buffer, layer, kept = Buffer(world(), nvl, 0), Layer(rank).trainable(), {}
    assert (buffer.group, buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (world(), nvl, 0)

    def flags():
        previous = EventOverlap(EventHandle())
        return {"previous_event": previous, "async_finish": True, "allocate_on_comm_stream": True}

    def awaited(results):
        results[-1].current_stream_wait()
        return results

    def dispatch(x, weights):
        layout, event = layout_of(buffer, layer.ids, EXPERTS, **flags())
        options = layout | flags() | {"previous_event": event}
        got = awaited(buffer.dispatch(x, topk_idx=layer.ids, topk_weights=weights, **options))
        kept.update(ids=got[1], handle=got[4])
        return got[0], got[2]

    train(
        layer,
        dispatch,
        lambda rows, weights: layer.by_token(rows, kept["ids"], weights),
        lambda y, weights: awaited(buffer.combine(y, kept["handle"], topk_weights=weights, **flags()))[:2],
        lambda grad: awaited(buffer.dispatch(grad, handle=kept["handle"], **flags()))[0],
    )


@on_drop_in(2)
def test_megatron_and_torchtitan_elastic_train(rank):
    size = ElasticBuffer.get_buffer_size_hint(
        world(), num_max_tokens_per_rank=MOST, hidden=HIDDEN, num_topk=TOPK
    )
    buffer = ElasticBuffer(
        world(), num_bytes=size, num_max_tokens_per_rank=MOST, deterministic=True, explicitly_destroy=True
    )
    assert (buffer.group, buffer.num_bytes, buffer.num_max_tokens_per_rank) == (world(), size, MOST)
    layer, kept = Layer(rank).trainable(), {}

    def flags():
        return {
            "previous_event": buffer.capture(),
            "async_with_compute_stream": True,
            "allocate_on_comm_stream": True,
        }

    def dispatch(x, weights):
        rows, kept["ids"], weights, kept["handle"], event = buffer.dispatch(
            x,
            topk_idx=layer.ids,
            topk_weights=weights,
            num_experts=EXPERTS,
            expert_alignment=1,
            num_sms=4,
            **flags(),
        )
        with event:
            return rows, weights

    def combine(y, weights):
        out, weights, event = buffer.combine(y, handle=kept["handle"], topk_weights=weights, **flags())
        with event:
            return out, weights

    def repeat(grad):
        assert kept["handle"].num_sms == 4
        return buffer.dispatch(grad, handle=kept["handle"], num_sms=4, do_cpu_sync=False)[0]

    train(layer, dispatch, lambda rows, weights: layer.by_token(rows, kept["ids"], weights), combine, repeat)


@pytest.mark.parametrize("rows", [None, 96], ids=["blocking", "non_blocking"])
@on_drop_in(2)
def test_megatron_and_torchtitan_hybrid_train(rank, rows):
    assert "fuse_permute_dispatch" in inspect.signature(HybridEPBuffer.dispatch_with_permute).parameters
    layer, kept = Layer(rank).trainable(), {}
    buffer = HybridEPBuffer(
        group=world(),
        hidden_dim=HIDDEN,
        max_num_of_tokens_per_rank=len(layer.x),
        num_local_experts=LOCAL,
        use_fp8=False,
        num_sms_dispatch_api=16,
        num_sms_combine_api=16,
        load_cached_kernels=True,
        use_shared_buffer=True,
        enable_custom_allgather=True,
    )
    routing, probs = indices_to_map(layer.ids, layer.weights, len(layer.x), EXPERTS)
    shared = {"scaling_factor": None, "pad_multiple": 4, "fuse_permute_dispatch": True}

    def dispatch(x, probs):
        hidden, probs, _, kept["counts"], kept["handle"] = buffer.dispatch_with_permute(
            hidden=x,
            routing_map=routing,
            probs=probs,
            num_of_experts_per_rank=LOCAL,
            num_permuted_tokens=rows,
            non_blocking=rows is not None,
            **shared,
        )
        assert kept["handle"][-1] == 0
        return hidden, probs

    def combine(y, probs):
        options = {"handle": kept["handle"], "pad_multiple": 4, "fuse_unpermute_combine": True}
        return buffer.combine_with_unpermute(hidden=y, probs=probs, **options)

    def repeat(grad):
        count = rows or kept["counts"].sum()
        return buffer.dispatch_with_permute(
            hidden=grad, handle=kept["handle"], num_permuted_tokens=count, **shared
        )[0]

    def experts(hidden, probs):
        return layer.by_expert(hidden, kept["counts"].cumsum(0), probs)

    train(layer, dispatch, experts, combine, repeat, probs)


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
