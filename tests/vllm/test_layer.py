"""The native back end's own calls, in real workers, with what the engines on CPU do not reach."""

import dataclasses
import os
import subprocess
import sys
import time
import types

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.forward_context import DPMetadata, create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils, utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils import mxfp8_utils
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4

import ferry_ep
from engines import forked, free_port, manager, on_engines, pass_on, pooled

NATIVE = {"FERRY_VLLM": "1"}
FP8 = torch.float8_e4m3fn
TOKENS = [130, 3]  # More than a tile of scales.
NO_REDUCTION = TopKWeightAndReduceNoOP()


class Layer:
    """Token `t` of the two ranks together picks experts `t % 8` and `t % 3 + 5`."""

    def __init__(self, llm, rank, hidden, quantization=None):
        self.config, self.quantization = (
            llm.llm_engine.vllm_config,
            quantization or FusedMoEQuantConfig.make(),
        )
        (moe,) = llm.apply_model(lambda model: model.model.layers[0].mlp.experts.moe_config)
        assert (
            all2all_utils.maybe_roundup_layer_hidden_size(hidden, moe.in_dtype, moe.moe_parallel_config)
            == hidden
        )
        with set_current_vllm_config(self.config):
            self.moe = dataclasses.replace(moe, hidden_dim=hidden)
            self.calls = all2all_utils.maybe_make_prepare_finalize(self.moe, self.quantization)
        self.calls.post_init_setup(
            types.SimpleNamespace(
                quant_config=self.quantization,
                moe_config=moe,
                expects_unquantized_inputs=False,
                activation_format=lambda: FusedMoEActivationFormat.PaddedStandard,
            )
        )
        x = torch.randn(sum(TOKENS), hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
        numbers = torch.arange(sum(TOKENS), dtype=torch.int32)
        ids = torch.stack([numbers % 8, numbers % 3 + 5], 1)
        self.x, self.ids = x.split(TOKENS)[rank], ids.split(TOKENS)[rank]
        comes = (ids // 4 == rank).any(1)
        self.rows, self.row_ids = x[comes], ids[comes].where(ids[comes] // 4 == rank, -1)

    def step(self, tokens=TOKENS):
        metadata = DPMetadata(torch.tensor(tokens))
        return override_forward_context(create_forward_context(None, self.config, dp_metadata=metadata))

    def prepare(self, deferred=False):
        weights = torch.ones(self.ids.shape)
        return self.calls.prepare(self.x, weights, self.ids, 8, None, False, self.quantization, deferred)

    def finalize(self, y, weights, ids):
        out = torch.empty_like(self.x)
        self.calls.finalize(out, y, weights, ids, False, NO_REDUCTION)
        return out

    def received(self, deferred=False):
        """The rows and scales of a whole step, and the link's bytes for its dispatch."""
        (calls,) = manager().calls.values()
        with self.step():
            before = calls.exchange.stats()["link_bytes"]
            x, scales, _, ids, weights = self.prepare(deferred)
            link_bytes = calls.exchange.stats()["link_bytes"] - before
            self.finalize(torch.zeros(len(x), self.x.shape[1], dtype=self.x.dtype), weights, ids)
        assert len(x) == sum(TOKENS)
        assert torch.equal(ids[: len(self.rows)], self.row_ids)
        assert (ids[len(self.rows) :] == -1).all()
        return x[: len(self.rows)], scales, link_bytes


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def check_fp8_blocks(llm, rank):
    layer = Layer(llm, rank, 384, FusedMoEQuantConfig.make(FP8, block_shape=[128, 128]))
    x, scales, _ = layer.received()
    blocks = layer.rows.float().view(len(x), 3, 128)
    assert x.dtype == FP8
    torch.testing.assert_close(scales[: len(x)], blocks.abs().amax(2) / 448)
    torch.testing.assert_close(
        x.float().view_as(blocks) * scales[: len(x), :, None], blocks, rtol=2**-4, atol=1e-4
    )
    x, scales, _ = layer.received(deferred=True)
    assert scales is None
    assert_same(x, layer.rows)


def check_mxfp8(llm, rank, swizzled):
    layer = Layer(llm, rank, 160, FusedMoEQuantConfig.make("mxfp8", is_scale_swizzled=swizzled))
    x, scales, _ = layer.received()
    expected, expected_scales = mxfp8_utils._mxfp8_e4m3_quantize_torch(layer.rows)
    assert_same(x, expected)
    if swizzled:
        assert (
            scales.shape
            == mxfp8_utils.swizzle_mxfp8_scale(torch.empty(sum(TOKENS), 5), sum(TOKENS), 160).shape
        )
        scales = nvfp4.convert_swizzled_to_linear(scales, sum(TOKENS), 160, 32)[:, :5]
    assert_same(scales[: len(x)].contiguous(), expected_scales)


def check_nvfp4(llm, rank, swizzled):
    scale = torch.full([4], 64.0)
    layer = Layer(
        llm, rank, 160, FusedMoEQuantConfig.make("nvfp4", a1_gscale=scale, is_scale_swizzled=swizzled)
    )
    x, scales, _ = layer.received()
    expected, expected_scales = nvfp4.ref_nvfp4_quant(layer.rows, scale[0], 16)
    assert scales.shape == ((256, 12) if swizzled else (sum(TOKENS), 10))
    if swizzled:
        scales = nvfp4.convert_swizzled_to_linear(scales, sum(TOKENS), 160, 16)[:, :10]
    assert_same(scales[: len(x)].contiguous(), expected_scales.to(FP8))
    # The two multiply by reciprocals that can differ in the last bit, which decides a few ties.
    assert (nvfp4.break_fp4_bytes(x, torch.float32) != expected).float().mean() < 0.002


def check_scales_of_one_rank(llm, rank):
    """vLLM's kernels for these are compiled, so see what they are given."""
    scale = torch.full([1], 2.0 + rank)
    for dtype, options in (("nvfp4", {"a1_gscale": scale}), (FP8, {"a1_scale": scale}), (FP8, {})):
        layer = Layer(llm, rank, 160, FusedMoEQuantConfig.make(dtype, **options))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(utils, "moe_kernel_quantize_input", lambda x, given, *_, **__: (x, given))
            x, given, _ = layer.received()
        assert_same(x, layer.rows)
        torch.testing.assert_close(given, scale if options else layer.rows.float().abs().max()[None] / 448)


def check_int8_by_token(llm, rank):
    layer = Layer(llm, rank, 1024, FusedMoEQuantConfig.make(torch.int8, per_act_token_quant=True))

    def quantize(x, *_, **__):
        scales = x.float().abs().amax(1, keepdim=True) / 127
        return (x / scales).round().to(torch.int8), scales

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "moe_kernel_quantize_input", quantize)
        x, scales, link_bytes = layer.received()
    assert_same(x, quantize(layer.rows)[0])
    assert_same(scales[: len(x)], quantize(layer.rows)[1])
    assert link_bytes < 0.6 * layer.received(deferred=True)[2]


def test_formats(model):
    def body(llm, rank):
        check_fp8_blocks(llm, rank)
        for swizzled in (False, True):
            check_mxfp8(llm, rank, swizzled)
            check_nvfp4(llm, rank, swizzled)
        check_scales_of_one_rank(llm, rank)
        check_int8_by_token(llm, rank)

    on_engines(model, body, 2, NATIVE)


def warm_up(llm, forward):
    """The worker's own run to measure its memory, which a CPU would skip."""

    def run(worker):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worker, "_should_warm_up_model", lambda: True)
            patch.setattr(worker.model_runner, "warming_up_model", forward)
            worker.determine_available_memory()

    llm.collective_rpc(lambda wrapper: run(wrapper.worker))


def check_that_later_stages_hear_of_it():
    assert pass_on(torch.ones(2, 2, dtype=torch.bfloat16)).tolist() == [[0, 1], [1, 1]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager(), "calls", {})  # The later stage's own exchange has not failed.
        with pytest.raises(ferry_ep.Error, match="an earlier pipeline stage has failed"):
            pooled()


def test_direct_combine_and_a_late_rank(model):
    def round_trip(layer):
        with layer.step():
            x, _, _, ids, weights = layer.prepare()
            y = layer.calls.allocate_fused_expert_output(x.shape, x.dtype, x.device, NO_REDUCTION)
            return layer.finalize(y.copy_(x * weights.sum(1, keepdim=True)), weights, ids)

    def body(llm, rank):
        layer = Layer(llm, rank, 100)
        warm_up(llm, lambda: time.sleep(rank * (timeout + 1)) or round_trip(layer))
        assert torch.equal(round_trip(layer), 2 * layer.x)
        assert not manager().query_fault()
        assert pooled().pooler_output == []
        assert (
            layer.calls.allocate_fused_expert_output((9999, 9999), torch.bfloat16, "cpu", NO_REDUCTION)
            is None
        )

        (calls,) = manager().calls.values()
        calls.fault_tolerant = True  # The flag itself needs servers.
        if rank == 1:
            get_ep_group().barrier()
        assert not round_trip(layer).any()
        if rank == 0:
            get_ep_group().barrier()
        assert manager().query_fault()
        assert manager().query_active_mask().tolist() == [0, 1]
        for end_of_a_step in (pooled, lambda: warm_up(llm, lambda: round_trip(layer))):
            with pytest.raises(
                ferry_ep.Error, match=r"the all-to-all has failed: .*of 5 s.* slow\. Look .* restart"
            ):
                end_of_a_step()
        check_that_later_stages_hear_of_it()

        manager().clean_buffers()
        manager().regroup()
        assert torch.equal(round_trip(layer), 2 * layer.x)
        assert not manager().query_fault()
        assert torch.equal(pass_on(layer.x.clone()), layer.x)
        assert pooled().pooler_output == []

        # vLLM gives a rank that is alone the same tensor for the experts' results and for their sums.
        manager().update_mask(1)
        manager().regroup()
        if rank == 0:
            with layer.step([TOKENS[0], 0]):
                x, _, _, ids, weights = layer.prepare()
                out = x.clone()
                layer.calls.finalize(out, out, weights, ids, False, NO_REDUCTION)
            assert torch.equal(out, layer.x * (layer.ids < 4).any(1, keepdim=True))

    timeout = 5
    on_engines(model, body, 2, NATIVE, all2all_timeout_seconds=timeout)


def test_a_new_group_of_elastic_ep_gets_its_own_exchange(model):
    """vLLM makes such groups apart from torch.distributed, with a store beside them."""
    ports = free_port(), free_port()

    def body(llm, rank):
        from vllm.distributed.utils import (
            StatelessProcessGroup,
            stateless_init_torch_distributed_process_group,
        )

        layer = Layer(llm, rank, 64)
        group = stateless_init_torch_distributed_process_group("127.0.0.1", ports[0], rank, 2, backend="gloo")
        store = StatelessProcessGroup.create("127.0.0.1", ports[1], rank, 2)
        with set_current_vllm_config(layer.config):
            standby = type(manager())(group, store, torch.device("cpu"))
            layer.calls = all2all_utils.maybe_make_prepare_finalize(layer.moe, None, all2all_manager=standby)
        manager().destroy()
        with layer.step():
            x, _, _, ids, weights = layer.prepare()
            assert torch.equal(
                layer.finalize(x * weights.sum(1, keepdim=True).to(x.dtype), weights, ids), 2 * layer.x
            )

    on_engines(model, body, 2, NATIVE)


def remove_manager_method():
    from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase

    del All2AllManagerBase.query_fault


def add_parameter():
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEPrepareAndFinalizeModular

    FusedMoEPrepareAndFinalizeModular.finalize = lambda self, output, bias: None


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            remove_manager_method,
            {},
            "differs from what Ferry's back end needs: .*query_fault.*Install vllm==",
        ),
        (add_parameter, {}, "Modular.finalize takes self, output, bias"),
        (
            lambda: None,
            {"additional_config": {"ferry": {"tokens": 1}}},
            "is {'tokens': 1}; pass .* max_tokens",
        ),
        (
            lambda: None,
            {"moe_backend": "flashinfer_moe_ep_cutedsl"},
            "FERRY_VLLM is on, so nixl_ep stands for Ferry",
        ),
    ],
)
def test_errors_name_their_cause(model, change, options, message):
    def body(_):
        change()
        with pytest.raises(AssertionError, match=message):
            on_engines(model, None, 2, NATIVE, **options)

    with forked(1, body, {}) as results:
        results()


def test_the_plugin_does_nothing_until_it_is_chosen():
    program = """if True:
        import importlib.metadata, sys
        (plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="ferry")
        plugin.load()()
        assert not {"torch", "vllm", "ferry_ep"} & sys.modules.keys()"""

    def run(value):
        environment = os.environ | {"FERRY_VLLM": value}
        return subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True
        )

    assert run(" Off").returncode == run("").returncode == 0
    assert "FERRY_VLLM is 'maybe'; use on or off" in run("maybe").stderr
