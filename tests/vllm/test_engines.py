"""Real vLLM engines on CPU ranks give the very bits of one engine without Ferry."""

import pytest
import torch

import ferry_ep
from engines import REQUESTS, answer, manager, on_engines, pass_on, pooled

NATIVE = {"FERRY_VLLM": "1"}
TWO_NODES = {"FERRY_RANKS_PER_NODE": "1", "FERRY_TRANSPORT": "libfabric:tcp"}
# Unequal batches. Rank 1 is soon idle, and rank 2 throughout.
BATCHES = [REQUESTS[:3], REQUESTS[3:5], []]
MICRO_BATCHES = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 2}


def assert_equal_to(control, answers, batches=BATCHES):
    assert list(answers) == [
        {request: control[request] for request in batch} for batch in batches[: len(answers)]
    ]


def exchange():
    (calls,) = manager().calls.values()
    return calls.exchange


def count_calls(owner, name):
    calls, original = [], getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: calls.append(kwargs) or original(*args, **kwargs))
    return calls


def watch_the_scratch():
    """For each combine, notes the micro-batch, its scratch, and the memory that the combine reads."""
    from vllm.v1.worker.ubatching import dbo_current_ubatch_id
    from vllm.v1.worker.workspace import current_workspace_manager

    scratch, (calls,), places = current_workspace_manager(), manager().calls.values(), []
    start = calls.start

    def noting_start(whole, send, tokens, *args, **kwargs):
        if whole == calls.exchange.combine:
            (view,) = scratch.get_simultaneous(((1,), torch.uint8))
            places.append((dbo_current_ubatch_id(), view.untyped_storage(), args[0].untyped_storage()))
        return start(whole, send, tokens, *args, **kwargs)

    calls.start = noting_start
    return places


def test_native_with_uneven_experts_and_a_checkpoint(model, control):
    def body(llm, rank):
        first = answer(llm, BATCHES[rank])
        manager().checkpoint_prepare()
        assert exchange().window_bytes == 0
        manager().checkpoint_restore()
        assert answer(llm, BATCHES[rank]) == first
        stats = exchange().stats()
        assert stats["dispatches"] == stats["combines"] > 0 == stats["host_waits"]
        return first

    assert_equal_to(control, on_engines(model, body, 3, NATIVE))


def test_native_overlaps_micro_batches_and_shared_experts_across_nodes(model, control):
    """The long prompt runs again alone, and so as one large batch."""
    batches = [REQUESTS[:3], REQUESTS[3:]]

    def body(llm, rank):
        from vllm.v1.worker.ubatching import UBatchContext

        sends, yields = count_calls(exchange(), "send_dispatch"), count_calls(UBatchContext, "_cpu_yield")
        combines = watch_the_scratch()
        got = answer(llm, batches[rank])
        assert all(scratch is not rows for _, scratch, rows in combines)
        assert [batch for batch, *_ in combines[:2]] == [0, 1]
        assert combines[0][1] is combines[1][1]
        assert 0 < 2 * len(sends) < len(yields)  # Large micro-batches yield too, but make whole calls.
        assert exchange().stats()["fallbacks"] == 0
        assert exchange().nodes == (0, 1)
        return got | answer(llm, REQUESTS[5:] * rank)

    options = MICRO_BATCHES | {
        "max_num_batched_tokens": 320,
        "additional_config": {"ferry": {"max_tokens": 16}},
    }
    assert_equal_to(control, on_engines(model, body, 2, NATIVE | TWO_NODES, **options), batches)


def test_native_with_eplb_and_experts_that_know_no_padding(model, control):
    def body(llm, rank):
        (state,) = llm.collective_rpc(lambda worker: worker.model_runner.eplb_state)[0].model_states.values()
        before = state.physical_to_logical_map.clone()
        got = answer(llm, BATCHES[rank])
        assert not torch.equal(state.physical_to_logical_map, before)
        return got

    eplb = {"num_redundant_experts": 2, "window_size": 2, "step_interval": 3, "use_async": False}
    options = {"enable_eplb": True, "eplb_config": eplb | {"communicator": "torch_gloo"}}
    assert_equal_to(control, on_engines(model, body, 2, NATIVE | {"FERRY_TEST_NO_PADDING": "1"}, **options))


def test_native_with_sequence_parallelism(model, control):
    def body(llm, rank):
        dispatches = count_calls(exchange(), "dispatch")
        got = answer(llm, BATCHES[rank])
        # The first step has 32 tokens on each of two ranks, and each worker takes half of its rank's.
        assert (len(dispatches[0]["x"]), dispatches[0]["capacity"]) == (16, 64)
        return got

    assert_equal_to(control, on_engines(model, body, 2, NATIVE, tensor_parallel_size=2)[::2])


def check_that_a_failure_stops_the_results(backend):
    assert pooled().pooler_output == []
    assert pass_on(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(ferry_ep.Error):  # On a GPU it would only be queued, as in a graph.
        backend.all_to_all(torch.ones(2, 4 + 4 * backend.rank))
    with pytest.raises(ferry_ep.Error, match=r"made a different call.*restart the job"):
        pooled()
    assert pass_on(torch.ones(2)).tolist() == [0, 1]
    backend.close()  # The later stage's own exchange has not failed.
    with pytest.raises(ferry_ep.Error, match="an earlier pipeline stage has failed"):
        pooled()


@pytest.mark.parametrize(
    ("backend", "options"),
    [("deepep_high_throughput", MICRO_BATCHES), ("deepep_low_latency", MICRO_BATCHES), ("deepep_v2", {})],
)
def test_drop_in(model, control, backend, options):
    def body(llm, rank):
        got = answer(llm, BATCHES[rank])
        (buffer,) = manager().handle_cache._cache.values()
        assert buffer.runtime.stats()["dispatches"] > 0
        check_that_a_failure_stops_the_results(buffer.runtime.backend)
        return got

    assert_equal_to(control, on_engines(model, body, 2, {}, all2all_backend=backend, **options))
