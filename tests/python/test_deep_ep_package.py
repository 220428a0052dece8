"""The deep_ep package's names, and what needs no peer."""

import ast
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import deep_ep
import ferry_ep.backend
from deep_ep import _normal
from dropin import Work, assert_ints, layout_of, on_drop_in, world
from ranks import ONLY_ON_GPU

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("deep_ep.utils", "EventHandle EventOverlap"),
        ("deep_ep.utils.event", "EventHandle EventOverlap"),
        ("deep_ep.comm", "get_physical_domain_size get_logical_domain_size destroy_all_managed_nccl_comm"),
        ("deep_ep.buffers.ep", "EPBuffer EPHandle"),
        ("deep_ep.buffers.allocator", "BufferAllocator"),
        ("deep_ep.buffers.base", "BufferBase"),
        ("deep_ep.buffers.bucket", "BucketBuffer BucketSession"),
        ("deep_ep.buffers.engram", "EngramBuffer"),
        ("deep_ep.buffers.pp", "PPBuffer"),
        ("hybrid_ep_cpp", "HybridEpConfigInstance"),
        ("deep_ep.buffer", "Buffer"),
        ("deep_ep.buffers.legacy", "Buffer"),
        ("deep_ep.buffers.elastic", "ElasticBuffer EPHandle"),
        ("deep_ep.hybrid_ep_buffer", "HybridEPBuffer HybridEpConfigInstance"),
        ("deep_ep._C", "Config EventHandle"),
        ("deep_ep_cpp", "Config EventHandle"),
    ],
)
def test_every_import_path_gives_the_same_classes(module, names):
    for name in names.split():
        assert getattr(importlib.import_module(module), name) is getattr(deep_ep, name)


def test_versions():
    assert (deep_ep.__version__, deep_ep.topk_idx_t) == ("2.1.0", torch.int64)
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert f'"ferry-ep=={version}"' in (ROOT / "compat/pyproject.toml").read_text()


STREAM = "previous_event async_finish allocate_on_comm_stream"
EVENTS = "previous_event previous_event_before_epilogue async_with_compute_stream allocate_on_comm_stream"
ONE_EVENT = "previous_event async_with_compute_stream allocate_on_comm_stream"
POSITIONAL = {
    "Buffer.__init__": "group num_nvl_bytes num_rdma_bytes low_latency_mode num_qps_per_rank "
    "allow_nvlink_for_low_latency_mode allow_mnnvl explicitly_destroy enable_shrink comm",
    "Buffer.get_dispatch_layout": f"topk_idx num_experts {STREAM}",
    "Buffer.dispatch": "x handle num_tokens_per_rank num_tokens_per_rdma_rank is_token_in_rank "
    f"num_tokens_per_expert topk_idx topk_weights expert_alignment num_worst_tokens config {STREAM}",
    "Buffer.combine": f"x handle topk_weights bias config {STREAM}",
    "Buffer.internode_dispatch": "x handle num_tokens_per_rank num_tokens_per_rdma_rank is_token_in_rank "
    f"num_tokens_per_expert topk_idx topk_weights expert_alignment config {STREAM}",
    "Buffer.internode_combine": f"x handle topk_weights bias config {STREAM}",
    "Buffer.low_latency_dispatch": "x topk_idx num_max_dispatch_tokens_per_rank num_experts "
    "cumulative_local_expert_recv_stats dispatch_wait_recv_cost_stats use_fp8 round_scale use_ue8m0 "
    "async_finish return_recv_hook",
    "Buffer.low_latency_combine": "x topk_idx topk_weights handle use_logfmt zero_copy async_finish "
    "return_recv_hook out combine_wait_recv_cost_stats overlap src_signals src_signal_expect_value",
    "ElasticBuffer.dispatch": "x topk_idx topk_weights cumulative_local_expert_recv_stats num_experts "
    f"num_max_tokens_per_rank expert_alignment num_sms num_qps {EVENTS} handle do_handle_copy do_cpu_sync "
    "do_expand do_zero_padding use_tma_aligned_col_major_sf",
    "ElasticBuffer.combine": f"x handle topk_weights bias num_sms num_qps {EVENTS}",
    "EPBuffer.__init__": "group num_bytes num_max_tokens_per_rank hidden num_topk use_fp8_dispatch "
    "lb_allocation_plan_or_num_bytes deterministic allow_hybrid_mode allow_multiple_reduction "
    "prefer_overlap_with_compute sl_idx num_allocated_qps num_cpu_timeout_secs num_gpu_timeout_secs "
    "explicitly_destroy",
    "EPBuffer.dispatch": "x topk_idx topk_weights cumulative_local_expert_recv_stats num_experts "
    f"num_max_tokens_per_rank expert_alignment num_sms num_qps {ONE_EVENT} handle do_handle_copy do_cpu_sync "
    "do_expand do_zero_padding use_tma_aligned_col_major_sf defer_epilogue",
    "EPBuffer.combine": f"x handle topk_weights bias num_sms num_qps {ONE_EVENT} defer_epilogue "
    "use_fp32_output",
    "HybridEPBuffer.dispatch": "hidden scaling_factor topk_idx topk_weights num_of_experts probs routing_map "
    "num_dispatched_tokens_tensor num_dispatched_tokens handle num_of_tokens_per_rank",
    "HybridEPBuffer.combine": "hidden probs handle",
}


@pytest.mark.parametrize("name", POSITIONAL)
def test_positional_arguments_are_in_upstreams_order(name):
    owner, method = name.split(".")
    parameters = inspect.signature(getattr(getattr(deep_ep, owner), method)).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert names == ["self", *POSITIONAL[name].split()]


@pytest.mark.parametrize("ranks", [1, 3, 8, 16, 192])
def test_size_hints_are_small_for_any_ranks(ranks):
    config = deep_ep.Buffer.get_dispatch_config(ranks)
    assert config.num_sms == deep_ep.Buffer.num_sms == 20
    rdma = config.get_rdma_buffer_size_hint(7168 * 2, ranks)
    assert (rdma == 0) == (ranks <= 8)
    decode = deep_ep.Buffer.get_low_latency_rdma_size_hint(2048, 7168, ranks, 448)
    for size in (config.get_nvl_buffer_size_hint(7168 * 2, ranks), decode):
        assert 0 < size <= 128 << 20
        assert size % 128 == rdma % 128 == 0
    with pytest.raises(RuntimeError, match="num_max_nvl_chunked_send_tokens is 0"):
        deep_ep.Config(20, 0)


@pytest.mark.parametrize(
    ("tokens", "topk", "experts", "ranks"),
    [(0, 2, 5, 9), (3, 3, 40, 20), (5001, 8, 250, 19), (70, 64, 8192, 1024)],
)
@on_drop_in(1)
def test_layout_of_more_than_eight_ranks(rank, tokens, topk, experts, ranks):
    ids = torch.randint(-1, experts + 2, (tokens, topk), generator=torch.Generator().manual_seed(tokens))
    valid = [[each for each in row if 0 <= each < experts] for row in ids.tolist()]
    homes = [{each // -(-experts // ranks) for each in row} for row in valid]
    nodes = [{home // 8 for home in row} for row in homes]
    buffer = deep_ep.Buffer(world())
    for dtype in (torch.int64, torch.int32):
        *counts, in_rank = buffer.runtime.backend.dispatch_layout(
            ids.to(rank.device, dtype), experts, ranks, 8
        )
        for got, rows, length in zip(
            counts, (valid, homes, nodes), (experts, ranks, -(-ranks // 8)), strict=True
        ):
            seen = Counter(each for row in rows for each in row)
            assert_ints(got, [seen[index] for index in range(length)])
        assert in_rank.tolist() == [[home in row for home in range(ranks)] for row in homes]


def test_it_uses_only_the_public_names_of_ferry():
    public = {"ferry_ep": ferry_ep.__all__, "ferry_ep.backend": ferry_ep.backend.__all__}
    used = []
    for path in Path(deep_ep.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("ferry_ep"):
                used += [(node.module, each.name) for each in node.names]
            elif isinstance(node, ast.Import):
                assert not any(each.name.startswith("ferry_ep.") for each in node.names), path
            elif isinstance(node, ast.Attribute):
                assert node.attr not in ("native", "_plan"), path
                if isinstance(node.value, ast.Name) and node.value.id == "ferry_ep":
                    used.append(("ferry_ep", node.attr))
    assert ("ferry_ep", "Exchange") in used
    assert [(module, name) for module, name in used if name not in public.get(module, ())] == []


@on_drop_in(1)
def test_more_than_eight_ranks_get_the_internode_handle(rank):
    buffer, (x, ids, _) = deep_ep.Buffer(world()), Work([3]).arguments(rank)
    route = buffer.dispatch(x, **layout_of(buffer, ids, 12)[0])[4].route
    in_rank = torch.ones(3, 20, dtype=torch.bool)
    counts = torch.arange(20, dtype=torch.int32)
    fields = _normal.handle_fields(route, 3, counts, counts[:7], in_rank, None, None)
    handle = _normal.Handle.make("Buffer.dispatch", route, fields)
    assert (len(handle), len(handle[7])) == (10, 7)
    assert all(isinstance(each, torch.Tensor) for each in handle)
    assert handle[0] is in_rank
    assert_ints(handle[-4], [rank * (rank + 1) // 2 for rank in range(20)])


@on_drop_in(1)
def test_events(rank):
    calls = []
    event = deep_ep.EventOverlap(deep_ep.EventHandle(), extra_tensors=(1,))
    event.register_hook_after_wait(lambda: calls.append("hook"))
    with pytest.raises(AssertionError, match="hook_after_wait is set already"):
        event.register_hook_after_wait(print)
    with event:
        assert calls == []
    event.current_stream_wait()
    assert (calls, event.extra_tensors) == (["hook"], (1,))
    assert event.event is not None
    with event(release_handle=True):
        pass
    assert event.event is None
    with event, pytest.raises(AssertionError, match="event is None"):
        event.current_stream_wait()
    assert isinstance(deep_ep.Buffer.capture().event, deep_ep.EventHandle)
    assert isinstance(deep_ep.ElasticBuffer.capture(), deep_ep.EventHandle)


@on_drop_in(1)
def test_a_communicator_and_the_raw_buffer(rank):
    class Communicator:
        Get_rank, Get_size = staticmethod(lambda: 0), staticmethod(lambda: 1)
        allgather = staticmethod(lambda mine: [mine])

    buffer = deep_ep.Buffer(None, 1024, 64, comm=Communicator())
    assert (buffer.rank, buffer.group_size) == (0, 1)
    runtime = buffer.runtime
    assert (runtime.is_available(), runtime.get_local_device_id()) == (True, rank.device.index or 0)
    assert (runtime.get_num_rdma_ranks(), runtime.get_rdma_rank(), runtime.get_root_rdma_rank(True)) == (
        1,
        0,
        0,
    )
    buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 2]), offset=3).fill_(5)
    assert_ints(buffer.get_local_buffer_tensor(torch.int32), [0] * 3 + [5] * 4 + [0] * 249)
    assert_ints(buffer.get_local_buffer_tensor(torch.int32, use_rdma_buffer=True), [0] * 16)
    with pytest.raises(RuntimeError, match="reach element 257"):
        buffer.get_local_buffer_tensor(torch.int32, (7,), 250)


@ONLY_ON_GPU
@on_drop_in(1)
def test_what_cannot_be_captured_fails_at_once(rank):
    buffer = deep_ep.HybridEPBuffer(world(), 8, 8, 2)
    x, routing = torch.ones(4, 8, device=rank.device), torch.ones(4, 2, dtype=torch.bool, device=rank.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.clone()
        with pytest.raises(RuntimeError, match="non_blocking=True"):
            buffer.dispatch_with_permute(hidden=x, routing_map=routing)
        with pytest.raises(RuntimeError, match="construct the buffer before the capture"):
            deep_ep.Buffer(world())
    assert len(buffer.dispatch_with_permute(hidden=x, routing_map=routing)[0]) == 8
