"""SGLang's own MoE layer, dispatchers and overlap, on the native back end and on the drop-in `deep_ep`."""

import contextlib
import functools
import importlib.util
import json
import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferry_ep
import formats
from conftest import Pools
from dropin import Work, assert_ints, on_drop_in, replayable
from ferry_ep import _watched
from reference import assert_bits

pytestmark = pytest.mark.skipif(
    "sglang" not in os.environ.get("FERRY_TEST_REQUIRE", "") and not importlib.util.find_spec("sglang"),
    reason="no sglang",
)
BOTH = pytest.mark.parametrize("back_end", ["native", "drop-in"])
HIDDEN = 512
ODD_HIDDEN = 200


@pytest.fixture(scope="module")
def pools(tmp_path_factory, gpu_environment):
    """Only these ranks import SGLang, so the tests do so in their bodies."""
    cache = {"SGLANG_CACHE_DIR": str(tmp_path_factory.mktemp("sglang"))}
    pools = Pools(tmp_path_factory, gpu_environment | cache)
    yield pools
    for pool in pools.idle.values():
        pool.close()


@contextlib.contextmanager
def serving(rank, back_end, hidden=HIDDEN, **flags):
    """Gives a layer, and a function that begins a step."""
    import sglang_process

    with sglang_process.server(rank, back_end, **flags):
        from sglang_layer import Layer

        yield Layer(rank, hidden), functools.partial(sglang_process.begin_step, rank)


def routing_of(rank, work):
    """The tokens, and the router's output for them."""
    x, ids, weights = work.arguments(rank)
    return {"hidden_states": x, "topk_output": SimpleNamespace(topk_ids=ids.int(), topk_weights=weights)}


def decode_sums(rank, work, by_rank):
    weights = work.batches[rank.index].weights
    return work.sums(rank, "column", ("rank",) if by_rank else (), weights=weights)


def decode(tokens, back_end, **options):
    return Work(
        tokens, hidden=HIDDEN, layout="masked", capacity=128 if back_end == "native" else 256, **options
    )


@BOTH
@on_drop_in(2)
def test_layer_prefills_and_decodes(rank, back_end):
    with serving(rank, back_end, ODD_HIDDEN) as (layer, begin_step):
        from sglang.srt.model_executor.runner_utils.deepep_adapter import DeepEPCudaGraphRunnerAdapter

        steps = [((600, 9), True), ((11, 5), False), ((0, 7), True), ((3, 0), False), ((128, 128), False)]
        for seed, (tokens, prefill) in enumerate(steps):
            DeepEPCudaGraphRunnerAdapter().capture(is_extend_in_batch=prefill)
            begin_step(tokens, prefill)
            x = layer.batch(tokens, seed)
            assert_bits(layer.block(x), layer.expected(x, by_rank=prefill or back_end == "native"))
        if back_end == "native":
            from ferry_ep.sglang._connection import connections

            ((exchange, _),) = connections().values()
            assert (exchange.stats()["dispatches"], exchange.stats()["host_waits"]) == (5, 2)


@BOTH
@on_drop_in(2, across=False)
def test_two_batches_overlap(rank, back_end):
    tuning = {"num_sms": 8, "num_max_nvl_chunked_send_tokens": 8}
    config = json.dumps({"normal_dispatch": tuning, "normal_combine": tuning})
    with serving(rank, back_end, enable_two_batch_overlap=True, deepep_config=config) as (layer, begin_step):
        from sglang.srt.batch_overlap.operations_strategy import DeepEPConfig

        assert DeepEPConfig.get_instance().num_sms == 8
        run, shapes = layer.block.experts.run_moe_core, set()
        layer.block.experts.run_moe_core = lambda dispatch_output: (
            shapes.add(dispatch_output.hidden_states.shape[1]) or run(dispatch_output)
        )
        for prefill, first, second in ((True, (40, 0), (33, 0)), (False, (6, 1), (5, 0))):
            begin_step([a + b for a, b in zip(first, second, strict=True)], prefill)
            batches, by_rank = [layer.batch(first), layer.batch(second, 1)], prefill or back_end == "native"
            shapes.clear()
            for x, out in zip(batches, layer.overlap_two_batches(batches, prefill, layers=2), strict=True):
                assert_bits(out, layer.expected(layer.expected(x, by_rank).to(x.device), by_rank))
        assert shapes == {128 if back_end == "native" else 256}


@BOTH
@pytest.mark.parametrize("blackwell", [False, True], ids=["signals by block", "signals by expert"])
@on_drop_in(2, across=False)
def test_combine_overlaps_the_last_gemm(rank, back_end, blackwell):
    with serving(rank, back_end, enable_single_batch_overlap=True) as (layer, begin_step):
        from sglang.srt.batch_overlap import single_batch_overlap
        from sglang.srt.layers.moe.token_dispatcher import DeepEPLLCombineInput, deepep
        from sglang.srt.layers.moe.utils import MoeRunnerBackend

        runner = MoeRunnerBackend.FLASHINFER_CUTEDSL if blackwell else MoeRunnerBackend.DEEP_GEMM
        dispatcher, work, between = layer.dispatcher, decode([100, 9], back_end), mock.Mock()
        begin_step([100, 9])
        dispatcher.register_deepep_dispatch_hook(between)
        got = dispatcher.dispatch(**routing_of(rank, work))
        between.assert_called_once()
        work.check_rows(rank, got.hidden_states)

        results = work.combine_arguments(rank)[0]
        y, stream = torch.full_like(results, torch.nan), torch.get_device_module(rank.device).Stream()
        with (
            mock.patch.object(single_batch_overlap, "is_blackwell", return_value=blackwell),
            mock.patch.object(deepep, "is_blackwell", return_value=blackwell),
        ):
            of_combine, of_gemm, meta = single_batch_overlap.compute_overlap_args(got, stream, runner)
            dispatcher.set_overlap_args(of_combine, meta)
            # As the kernels do: DeepGEMM chooses its blocks, and signals only those that hold rows.
            signals = torch.full_like(got.masked_m, of_gemm.num_sms)
            if not blackwell:
                meta.update(block_m=64, threshold=7)
                starts = torch.arange(0, y.shape[1], 64, device=rank.device)
                signals = 7 * (starts < got.masked_m[:, None]).int().flatten()

            def gemm():
                y.copy_(results)
                of_gemm.signal.view(torch.int32).copy_(signals)

            of_gemm.start_event.record()
            # On CPU a call blocks its thread, so another stands for the GEMM's stream.
            later = threading.Timer(0.05, gemm)
            gemm() if rank.on_gpu else later.start()
            out = dispatcher.combine(combine_input=DeepEPLLCombineInput(y, got.topk_ids, got.topk_weights))
        assert_bits(out, decode_sums(rank, work, by_rank=back_end == "native"))


def check_quantised(rank, work, data, scales, sent, layout):
    """`sent` has each rank's data and scales."""
    defined, shape = work.origins[rank.index].defined, work.rows_shape(rank.index)
    want_data, want_scales = (work.gather(rank.index, each) for each in zip(*sent, strict=True))
    assert (data.dtype, data.shape[:-1], data.is_contiguous()) == (want_data.dtype, shape, True)
    assert_bits(formats.as_bytes(data.flatten(0, -2))[defined], formats.as_bytes(want_data)[defined])
    stored = formats.read_scales(scales, layout, shape, want_scales)
    assert_bits(stored[defined], formats.as_bytes(want_scales)[defined])


@BOTH
@pytest.mark.parametrize("blackwell", [False, True], ids=["FP32 scales", "E8M0 scales"])
@on_drop_in(2, across=False)
def test_fp8_comes_as_deep_gemm_takes_it(rank, back_end, blackwell):
    with serving(rank, back_end, blackwell=blackwell) as (layer, begin_step):
        layer.dispatcher.set_quant_config({"weight_dtype": formats.FP8})
        name, layout = ("fp8_pow2", "packed") if blackwell else ("fp8", "column")
        for prefill, work in (
            (False, decode([9, 0], back_end)),
            (True, Work([0, 30], hidden=HIDDEN, layout="rank")),
        ):
            begin_step([len(x) for x in work.of_all("x")], prefill)
            got = layer.dispatcher.dispatch(**routing_of(rank, work))
            sent = [formats.quantize(x, name, None, layout) for x in work.of_all("x")]
            scales, seen = got.hidden_states_scale, layout
            if prefill:  # The runner's scatter takes any strides.
                assert scales.dtype == (torch.int32 if blackwell else torch.float32)
                scales, seen = formats.as_bytes(scales).view(sent[0][1].dtype), "row"
                ids, weights = work.ids_and_weights(rank.index)
                assert_bits(got.topk_ids, ids.long())
                assert_bits(got.topk_weights, weights)
                assert got.num_recv_tokens_per_expert == work.counts(rank.index, align=128)
            else:
                assert_ints(got.masked_m, work.counts(rank.index))
                assert got.expected_m == (8, 1)[rank.index]
            check_quantised(rank, work, got.hidden_states, scales, sent, seen)
            layer.dispatcher.combine(combine_input=(work.combine_arguments(rank)[0], *got[2:4]))


@BOTH
@pytest.mark.parametrize("per_token", [False, True], ids=["one global scale", "a scale for each token"])
@on_drop_in(2, across=False)
def test_nvfp4_comes_as_flashinfer_takes_it(rank, back_end, per_token):
    with serving(rank, back_end, deepep_mode="low_latency") as (layer, begin_step):
        from sglang_kernels import quantize_per_token_nvfp4

        work, factors = decode([9, 4], back_end), torch.full((6,), 3.0, device=rank.device)
        layer.dispatcher.set_quant_config(
            {"dispatcher_output_dtype": "nvfp4", "nvfp4_per_token_activation": True}
            if per_token
            else {"input_global_scale": factors}
        )
        begin_step([9, 4], prefill=True)
        got = layer.dispatcher.dispatch(**routing_of(rank, work))
        data, scales = got.hidden_states, got.hidden_states_scale.permute(5, 2, 4, 0, 1, 3)
        if per_token:
            sent, defined = (
                [quantize_per_token_nvfp4(x) for x in work.of_all("x")],
                work.origins[rank.index].defined,
            )
            want = work.gather(rank.index, [each[2][:, None] for each in sent]).view(data.shape[:2])
            assert_bits(got.per_token_scale.cpu()[defined.view_as(want)], want[defined.view_as(want)])
        else:
            sent = [formats.quantize(x, "nvfp4", factors[0], "tiled") for x in work.of_all("x")]
            data = data.permute(2, 0, 1)
            assert got.per_token_scale is None
        check_quantised(rank, work, data, scales, [each[:2] for each in sent], "tiled")
        out = layer.dispatcher.combine(combine_input=(work.combine_arguments(rank)[0], *got[2:4]))
        assert_bits(out, decode_sums(rank, work, by_rank=back_end == "native" and not per_token))


@on_drop_in(2, across=False)
def test_decode_outputs_hold_the_live_batch(rank):
    def capacity(tokens, **step):
        """Every token picks expert 0, so that its matrix is as full as it can be."""
        work = Work(tokens, hidden=HIDDEN)
        arguments = routing_of(rank, work)
        arguments["topk_output"].topk_ids[:] = torch.arange(5)
        begin_step(tokens, **step)

        def round_trip():
            got = layer.dispatcher.dispatch(**arguments)
            return got, layer.dispatcher.combine(combine_input=(got.hidden_states, *got[2:4]))

        got, out = replayable(rank, round_trip)()
        assert got.masked_m[0] == (sum(tokens) if rank.index == 0 else 0)
        x, weights = arguments["hidden_states"], arguments["topk_output"].topk_weights
        torch.testing.assert_close(out, (x * weights.sum(1, keepdim=True)).bfloat16())
        return got.hidden_states.shape[1]

    with serving(rank, "native") as (layer, begin_step):
        assert [capacity(each) for each in ([0, 0], [127, 1], [1, 128], [1100, 0])] == [128, 128, 256, 1152]
        assert capacity([1, 128], shared=False) == 256
        with pytest.raises(ValueError, match="PER_RANK is 128, but this rank has 129 tokens"):
            capacity([129, 129], shared=False)
    with serving(rank, "native", attn_dp_size=1) as (layer, begin_step):
        assert capacity([3, 2], shared=False) == 128
        assert capacity([129, 128], shared=False) == 384


@BOTH
@on_drop_in(2, across=False)
def test_expert_distribution_is_recorded(rank, back_end):
    for mode, recording in (("low_latency", "stat"), ("normal", "stat_approx"), ("normal", "per_token")):
        flags = {"deepep_mode": mode, "expert_distribution_recorder_mode": recording}
        with serving(rank, back_end, chunked_prefill_size=32, **flags) as (layer, begin_step):
            from sglang.srt.eplb import expert_distribution

            sizes = SimpleNamespace(num_layers=1, num_physical_experts=12, num_local_physical_experts=6)
            with mock.patch.object(expert_distribution, "get_device", return_value=rank.device):
                gatherer = expert_distribution._SinglePassGatherer.init_new(sizes, rank.index)
            recorder = SimpleNamespace(
                on_deepep_dispatch_normal=functools.partial(gatherer.on_deepep_dispatch_normal, 0),
                on_deepep_dispatch_low_latency=functools.partial(gatherer.on_deepep_dispatch_low_latency, 0),
            )
            expert_distribution.set_global_expert_distribution_recorder(recorder)
            work = Work([20, 7], hidden=HIDDEN, layout="rank")
            begin_step([20, 7])
            layer.dispatcher.dispatch(**routing_of(rank, work))
            if recording == "per_token":
                (seen,), ids = gatherer._misc_objects, work.batches[rank.index].ids
                assert seen["num_tokens_per_rank"] == [work.tokens_from(each)[rank.index] for each in (0, 1)]
                assert seen["num_tokens_per_expert"] == ids[ids >= 0].bincount(minlength=12).tolist()
            else:
                counts = gatherer.collect()["global_physical_count"].view(2, 6)[rank.index].tolist()
                padded = mode == "normal" and back_end == "drop-in"
                assert counts == work.counts(rank.index, align=128 if padded else 1)


@pytest.mark.parametrize("expand", ["0", "1"], ids=["prefill by token", "prefill by expert"])
@on_drop_in(2, across=False)
def test_deepep_v2_runs_on_the_drop_in(rank, expand):
    flags = {"moe_a2a_backend": "deepep_v2", "deepep_v2_mode": "hybrid"}
    with (
        mock.patch.dict(os.environ, SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND=expand),
        serving(rank, "drop-in", **flags) as (layer, begin_step),
    ):
        from sglang.srt.layers.moe.token_dispatcher import DeepEPv2CombineInput

        for prefill, tokens, fp8 in ((True, [40, 9], False), (False, [7, 0], False), (False, [3, 8], True)):
            by_expert = not prefill or expand == "1"
            work = Work(tokens, hidden=HIDDEN, **({"align": 128} if by_expert else {"layout": "rank"}))
            layer.dispatcher._impl.use_fp8_dispatch = fp8
            begin_step(tokens, prefill)
            got = layer.dispatcher.dispatch(**routing_of(rank, work))
            results, y = (
                work.combine_arguments(rank)[0],
                torch.empty_like(got.hidden_states, dtype=torch.bfloat16),
            )
            rows, real = len(results), work.origins[rank.index].source >= 0
            if fp8:
                sent = zip(*(formats.quantize(x, "fp8") for x in work.of_all("x")), strict=True)
                for part, each in zip(got[:2], sent, strict=True):
                    want = work.gather(rank.index, each)
                    assert_bits(formats.as_bytes(part[:rows])[real], formats.as_bytes(want)[real])
            else:
                work.check_rows(rank, got.hidden_states[:rows])
            ids, weights = work.ids_and_weights(rank.index)
            chosen = real if by_expert else ids >= 0
            assert_bits(got.topk_weights[:rows].cpu()[chosen], weights[chosen])
            if by_expert:
                ends, counts = got.psum_num_recv_tokens_per_expert.cpu(), work.counts(rank.index)
                assert (ends % 128).tolist() == counts
            else:
                assert_bits(got.topk_ids, ids.long())
            y[:rows] = results
            out = layer.dispatcher.combine(DeepEPv2CombineInput(y, None if by_expert else got.topk_weights))
            assert_bits(out, work.sums(rank, "column"))


@on_drop_in(2, across=False)
def test_a_silent_rank_becomes_inactive(rank):
    flags = {"deepep_mode": "low_latency", "elastic_ep_backend": "mooncake"}
    for silent in (False, True):
        with (
            mock.patch.dict(os.environ, {"FERRY_TIMEOUT": "1.5"} if silent else {}),
            serving(rank, "native", **flags) as (layer, begin_step),
        ):
            from sglang.srt.elastic_ep import elastic_ep

            from ferry_ep.sglang._connection import connections

            manager, balancer = (
                elastic_ep.ElasticEPStateManager,
                mock.Mock(rebalance=mock.Mock(return_value=iter(()))),
            )
            manager._instance = state = manager._build_state(device=rank.device)
            state.effective_ep_size = 2
            assert layer.dispatcher.prebuild_pending
            layer.dispatcher.prebuild()
            assert not layer.dispatcher.prebuild_pending
            begin_step([6, 3])
            x = layer.batch([6, 3])
            if silent and rank.index == 1:
                dist.barrier()
            assert_bits(
                layer.block(x), layer.expected(x, by_rank=False, ranks=[rank.index] if silent else None)
            )
            repeats = elastic_ep.maybe_rebalance_after_rank_fault(eplb_manager=balancer)
            assert state.active_ranks.tolist() == [1, 0 if silent else 1]
            assert repeats == balancer.rebalance.called == (silent and rank.index == 0)
            if silent and rank.index == 0:
                dist.barrier()
            dist.barrier()
            for _, recovery in connections().values():
                recovery.close()
            manager._instance = None


def pass_on(rank, kind):
    """Sends a message of a pipeline's stage to this same process. Returns a function that receives it."""
    from sglang.srt.managers.scheduler_pp_mixin import SchedulerPPMixin

    stage, sent = SchedulerPPMixin(), []
    stage.pp_group = SimpleNamespace(
        send_tensor_dict=lambda tensor_dict, **_: sent.append(tensor_dict) or [],
        recv_tensor_dict=lambda **_: sent.pop(),
    )
    stage.pp_comm_stream, stage.pp_comm_stream_ctx = None, contextlib.nullcontext()
    stage.attn_tp_group, stage._pp_tensor_dict_inbox = SimpleNamespace(world_size=2), {}
    stage._pp_send_dict_to_next_stage({"rows": torch.ones(2, device=rank.device)}, msg_type=kind)

    def receive():
        assert stage._pp_recv_typed_dict(kind)[0].keys() == {"rows", "__msg_type__"}
        rank.wait_for_device()

    return receive


@BOTH
@on_drop_in(2, across=False)
def test_nothing_uses_the_results_of_a_failed_step(rank, back_end):
    with (
        mock.patch.dict(os.environ, FERRY_TIMEOUT="1.5"),
        mock.patch.object(_watched, "_WATCHED", set()) as exchanges,
        serving(rank, back_end, deepep_mode="low_latency") as (layer, begin_step),
    ):
        from sglang.srt.disaggregation.prefill import SchedulerDisaggregationPrefillMixin
        from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
        from sglang.srt.runtime_context import get_buffer

        def check_refusal(message):
            for use in (
                lambda: torch.cuda.CUDAGraph.replay(None),
                lambda: SchedulerOutputStreamer.stream_output(streamer, [], False),
                lambda: SchedulerDisaggregationPrefillMixin._send_kv(None, None, 0),
            ):
                with pytest.raises(ferry_ep.Error, match=message):
                    use()

        begin_step([6, 3])
        batch = layer.batch([6, 3])
        dist.barrier()
        layer.block(batch)
        pass_on(rank, "proxy")()
        streamer = mock.Mock(defer_outputs=False)
        SchedulerOutputStreamer.stream_output(streamer, [], False)
        streamer._stream_output_generation.assert_called_once()
        if rank.index == 0:
            with contextlib.suppress(ferry_ep.PeerError):  # On a GPU, it only queues the calls.
                layer.block(batch)
            receive = pass_on(rank, "proxy")
            rank.wait_for_device()
            check_refusal(r"rank 1 did not answer.* is only slow\. (?!.*exclude).*restart the")
            exchanges.clear()  # From here on, this is the next stage.
            receive()
            receive = pass_on(rank, "output")
            get_buffer("ferry_other_stages", dict).clear()  # And now the first one.
            SchedulerOutputStreamer.stream_output(streamer, [], False)
            receive()
            check_refusal("another pipeline stage has failed")
        dist.barrier()


@on_drop_in(2, across=False)
def test_what_cannot_work_stops_the_server(rank):
    from sglang.srt.layers.moe.token_dispatcher import deepep

    import sglang_process

    elastic = {"elastic_ep_backend": "mooncake"}
    for message, flags in {
        "--deepep-mode is auto": elastic,
        "leave out --max-ep-size": elastic | {"deepep_mode": "low_latency", "max_ep_size": 4},
    }.items():
        with pytest.raises(ValueError, match=message), serving(rank, "native", **flags):
            pass

    theirs = deepep.DeepEPDispatcher
    for message, change in {
        "a new member, rewind": mock.patch.object(theirs, "rewind", print, create=True),
        "combine_a takes self, rows": mock.patch.object(theirs, "combine_a", lambda self, rows: rows),
        "DeepEPLLDispatchOutput takes rows": mock.patch.object(
            deepep, "DeepEPLLDispatchOutput", lambda rows: rows
        ),
        "no attribute 'clean_buffer'": mock.patch.object(deepep, "DeepEPBuffer", object),
    }.items():
        refusal = pytest.raises(SystemExit, match=f"{message}.* Install sglang==1.0.1")
        with change, refusal, sglang_process.plugins_loaded(FERRY_SGLANG=" On"):
            pass
    with (
        pytest.raises(SystemExit, match="FERRY_SGLANG is 'yes'"),
        sglang_process.plugins_loaded(FERRY_SGLANG="yes"),
    ):
        pass
    assert deepep.DeepEPDispatcher is theirs


def test_plugin_imports_nothing_until_it_is_chosen(python):
    program = """
import importlib.metadata, sys
importlib.metadata.entry_points(group="sglang.srt.plugins")["ferry"].load()()
assert not {"ferry_ep", "sglang", "torch"} & set(sys.modules)
"""
    python("-c", program)
