"""The calls of Megatron and torchtitan, in their order and with their keywords. Neither is imported."""

import inspect

import pytest
import torch

from deep_ep import Buffer, ElasticBuffer, HybridEPBuffer
from deep_ep.hybrid_ep_buffer import indices_to_map
from deep_ep.utils import EventHandle, EventOverlap
from dropin import layout_of, on_drop_in, world
from dropin_layer import EXPERTS, HIDDEN, LOCAL, MOST, TOPK, Layer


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
def test_megatron_elastic_train(rank):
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
def test_megatron_hybrid_train(rank, rows):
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
