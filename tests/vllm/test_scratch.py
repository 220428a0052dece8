"""The scratch memory that the native back end spares."""

import functools
import types

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.v1.worker import workspace

from engines import forked


def in_a_child(body):
    """The back end's changes to vLLM must not reach the other tests."""

    def run(_):
        from ferry_ep.vllm import _scratch

        _scratch.install()
        body()

    with forked(1, run, {}) as results:
        results()


def as_micro_batch(number, run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workspace, "dbo_current_ubatch_id", lambda: number)
        return run()


def test_micro_batches_share_the_scratch_but_not_what_a_layer_keeps():
    def body():
        workspace.init_workspace_manager(torch.device("cpu"), num_ubatches=2, num_lanes=2)
        manager, spec = workspace.current_workspace_manager(), ((1024,), torch.uint8)

        def scratch():
            return manager.get_simultaneous(spec)[0].data_ptr()

        first = scratch()
        manager.reserve_ubatch_workspaces(lane=0)
        assert sum(each is not None for each in manager._current_workspaces) == 1
        assert as_micro_batch(1, scratch) == first
        with workspace.use_workspace_lane(1):
            assert as_micro_batch(1, scratch) == scratch() != first

        persistent = functools.partial(manager.get_persistent, "key", *spec)
        assert persistent() is persistent() is not as_micro_batch(1, persistent)
        retained = functools.partial(manager.get_retained, "key", *spec)
        intact = [as_micro_batch(number, retained)[1] for number in (0, 0, 1, 0)]
        assert intact == [False, True, False, False]

    in_a_child(body)


@pytest.mark.parametrize(("activation", "width"), [("silu", 24), ("relu2_no_mul", 48)])
def test_triton_experts_get_the_scratch_that_they_use(activation, width):
    """Their own `apply` cuts up the buffers, and refuses one that is too small. Its kernels are left out."""

    def body():
        experts, kind = object.__new__(triton_moe.TritonExperts), MoEActivation(activation)
        vars(experts).update(
            moe_config=types.SimpleNamespace(moe_parallel_config=None),
            quant_config=FusedMoEQuantConfig.make(),
            activation_config=types.SimpleNamespace(clamp_limit=None),
            activation_key=None,
            defer_finalize=False,
            quantization_emulation=False,
        )
        experts._uses_post_gemm2_hook = lambda _: False
        outputs = []
        experts.activation = lambda _, output, *args, **kwargs: outputs.append(output)
        experts.moe_sum = triton_moe.invoke_fused_moe_triton_kernel = lambda *args, **kwargs: None
        triton_moe._prepare_expert_assignment = lambda *args, **kwargs: (None,) * 3
        triton_moe.try_get_optimal_moe_config = lambda *args, **kwargs: {}
        x, ids = torch.zeros(10, 256), torch.zeros(10, 2, dtype=torch.int32)
        w1, w2 = torch.zeros(4, 48, 256), torch.zeros(4, 256, width)
        first, second, out = map(torch.zeros, experts.workspace_shapes(10, 48, 256, 2, 4, 4, None, kind))
        experts.apply(out, x, w1, w2, ids.float(), ids, kind, 4, None, None, None, first, second, None, False)
        assert [each.numel() for each in outputs] == [first.numel()]

    in_a_child(body)
