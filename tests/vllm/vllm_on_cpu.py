"""A vLLM plugin that lets its CUDA wheel serve on CPU ranks.

The model runner is vLLM's own for GPUs, whose Triton kernels run in Triton's interpreter. Torch takes the
place of the compiled kernels: attention, matrix products, the choice of replicas, the experts and greedy
sampling. The scheduler, the model, EPLB, micro-batches, fault handling and the DeepEP classes are unchanged.

The arithmetic is made independent of the batch and of the order of sums, so that any back end must give the
same bits as one engine without expert parallelism.
"""

import contextlib
import os

import torch
from torch.nn import functional


def store_keys(key, value, key_cache, value_cache, slots, *_, **__):
    (tokens,) = torch.where(slots >= 0)
    blocks, offsets = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[tokens], value[tokens]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = (
            torch.cat([*cache[blocks]], 1)[:, :length].double() for cache in (key_cache, value_cache)
        )
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        output[start:end] = functional.scaled_dot_product_attention(
            query[start:end].double().transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def linear(x, weight, bias):
    return functional.linear(x.double(), weight.double(), bias if bias is None else bias.double()).to(x.dtype)


def expert(x, w1, w2):
    """In eighths up to 2. With two weights in quarters up to 1, every sum is exact in BF16."""
    gate, up = functional.linear(x.double(), w1.double()).chunk(2, -1)
    return (functional.linear(functional.silu(gate) * up, w2.double()) * 8).round().clamp(-16, 16) / 8


def to_replicas(
    topk_ids, expert_load_view, logical_to_physical_map, logical_replica_count, record_enabled, **_
):
    """On CPU vLLM would leave the ids as they are, wherever EPLB has moved the experts."""
    logical = topk_ids.long().clamp(min=0)
    replica = torch.arange(len(logical))[:, None] % logical_replica_count[logical].clamp(min=1)
    physical = logical_to_physical_map[logical, replica].where(topk_ids >= 0, -1)
    if record_enabled:
        expert_load_view += physical[physical >= 0].bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


def _replace_kernels():
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.router import base_router
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
    from vllm.v1.worker.gpu.sample import logprob, sampler

    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = store_keys, attend
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: setattr(layer, "cpu_linear", linear)
    base_router.eplb_map_to_physical_and_record = to_replicas
    # These two are slow in the interpreter.
    sampler.gumbel_sample = lambda logits, *_, **__: logits.argmax(-1)
    logprob.compute_token_logprobs = lambda logits, ids: logits.float().log_softmax(-1).gather(1, ids.long())
    route = CPURouter._compute_routing

    def route_in_quarters(*args, **kwargs):
        weights, ids = route(*args, **kwargs)
        return (weights * 4).round() / 4, ids

    CPURouter._compute_routing = route_in_quarters


def _replace_experts():
    from vllm.model_executor.layers.fused_moe import modular_kernel as mk
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.fused_moe.oracle import unquantized
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate

    class FlatExperts(CPUUnquantizedExperts):
        expects_unquantized_inputs = False
        __init__ = mk.FusedMoEExpertsModular.__init__
        process_weights_after_loading = mk.FusedMoEExpertsModular.process_weights_after_loading

        @staticmethod
        def activation_format():
            formats = mk.FusedMoEActivationFormat
            return formats.Standard if "FERRY_TEST_NO_PADDING" in os.environ else formats.PaddedStandard

        def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **others):
            owned = (
                range(len(w1))
                if expert_map is None
                else [expert_map.tolist().index(e) for e in range(len(w1))]
            )
            counts = getattr(others["expert_tokens_meta"], "expert_num_tokens", None)
            assert counts is None or counts.tolist() == [(topk_ids == e).sum() for e in owned]
            if "FERRY_TEST_NO_PADDING" in os.environ:
                assert (topk_ids >= 0).all()
                assert not hidden_states[(expert_map[topk_ids] < 0).all(1)].any()
            output.zero_()
            for local, number in enumerate(owned):
                rows, columns = torch.where(topk_ids == number)
                y = expert(hidden_states[rows], w1[local], w2[local]) * topk_weights[rows, columns, None]
                output.index_add_(0, rows, y.to(output.dtype))

    class MaskedExperts(FlatExperts):
        @staticmethod
        def activation_format():
            return mk.FusedMoEActivationFormat.BatchedExperts

        def finalize_weight_and_reduce_impl(self):
            return TopKWeightAndReduceDelegate()

        def workspace_shapes(self, _rows, _width, hidden, _topk, _experts, local_experts, *_):
            return (0,), (0,), (local_experts, self.max_num_tokens * self.num_dispatchers, hidden)

        def apply(self, output, hidden_states, w1, w2, expert_tokens_meta, **_):
            for local, rows in enumerate(expert_tokens_meta.expert_num_tokens.tolist()):
                output[local, :rows] = expert(hidden_states[local, :rows], w1[local], w2[local])

    unquantized.backend_to_kernel_cls = lambda backend: [FlatExperts, MaskedExperts]


def _allow_gpu_features():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import torch_utils
    from vllm.v1.worker import cpu_worker
    from vllm.v1.worker.gpu import ubatch_utils

    restrict = CpuPlatform.check_and_update_config

    def keep_settings(config):
        parallel = config.parallel_config
        asked = parallel.enable_dbo, parallel.distributed_executor_backend
        restrict(config)
        parallel.enable_dbo, parallel.distributed_executor_backend = asked
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # A new process would import vLLM again.

    CpuPlatform.check_and_update_config = staticmethod(keep_settings)
    CpuPlatform.supports_eplb = staticmethod(lambda: True)
    cpu_worker.get_worker_memory_nodes = lambda ids: [0]
    ubatch_utils.create_sm_control_context = lambda config: contextlib.nullcontext()
    torch.ops._C.init_cpu_memory_env = torch.accelerator.set_device_index = lambda _: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.Event.elapsed_time = lambda start, end: 0
    torch_utils._StreamPlaceholder.wait_event = lambda stream, event: None
    torch_utils._StreamPlaceholder.__eq__ = lambda stream, other: True  # A CPU has one stream.


def _use_scratch_as_on_a_gpu():
    """On CPU vLLM would give the experts new tensors, and never ask a back end for their output."""
    from vllm.model_executor.layers.fused_moe import modular_kernel
    from vllm.v1.worker import cpu_worker, workspace

    modular_kernel.current_platform = type(modular_kernel.current_platform)()
    modular_kernel.current_platform.is_cpu = lambda: False
    init_device = cpu_worker.CPUWorker.init_device

    def with_scratch(worker):
        init_device(worker)
        workspace.init_workspace_manager(worker.device, 2 if worker.parallel_config.enable_dbo else 1)

    cpu_worker.CPUWorker.init_device = with_scratch


def _allow_deep_ep():
    """vLLM imports and chooses its DeepEP classes only on a GPU."""
    from vllm.distributed.device_communicators import all2all
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2

    for module in (deepep_ht, deepep_ll, deepep_v2):
        vars(all2all_utils).update({k: v for k, v in vars(module).items() if k.lower().startswith("deepep")})
    all2all.DeepEPV2All2AllManager._check_gin_support = lambda self, group: None
    managers = {
        "deepep_high_throughput": all2all.DeepEPHTAll2AllManager,
        "deepep_low_latency": all2all.DeepEPLLAll2AllManager,
        "deepep_v2": all2all.DeepEPV2All2AllManager,
    }
    construct = CpuCommunicator.__init__

    def with_deep_ep(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        if self.use_all2all and self.all2all_backend in managers:
            self.all2all_manager = managers[self.all2all_backend](self.cpu_group)

    CpuCommunicator.__init__ = with_deep_ep


def install():
    from vllm import ModelRegistry
    from vllm.v1.worker.cpu import shm  # noqa: F401 (It replaces torch's streams, and must come first.)

    _allow_gpu_features()
    _replace_kernels()
    _replace_experts()
    _use_scratch_as_on_a_gpu()
    if "FERRY_VLLM" not in os.environ:
        _allow_deep_ep()
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM

    # Otherwise vLLM starts a process to look at the class.
    ModelRegistry.register_model("DeepseekV2ForCausalLM", DeepseekV2ForCausalLM)
