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
        got = answer(llm, batches[rank])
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
