"""Qwen3's MoE block as SGLang builds it, with its router, experts and dispatcher, and what it must give."""

from types import SimpleNamespace

import torch
from sglang.srt.batch_overlap import operations, operations_strategy
from sglang.srt.layers.dp_attention import DpPaddingMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock

from reference import fma
from sglang_kernels import matmul, silu_and_mul

EXPERTS, TOPK, INTERMEDIATE = 12, 5, 8


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


class Layer:
    def __init__(self, rank, hidden):
        self.rank, self.hidden, self.local = rank, hidden, EXPERTS // rank.size
        sizes = {"num_experts": EXPERTS, "num_experts_per_tok": TOPK, "moe_intermediate_size": INTERMEDIATE}
        torch.set_default_dtype(torch.bfloat16)
        try:
            self.block = Qwen3MoeSparseMoeBlock(0, SimpleNamespace(hidden_size=hidden, **sizes))
        finally:
            torch.set_default_dtype(torch.float32)
        self.up = random(1, EXPERTS, 2 * INTERMEDIATE, hidden) / 16
        self.down = random(2, EXPERTS, hidden, INTERMEDIATE)
        experts, mine = self.block.experts, slice(rank.index * self.local, (rank.index + 1) * self.local)
        experts.w13_weight.copy_(self.up[mine])
        experts.w2_weight.copy_(self.down[mine])
        self.block.gate.weight.copy_(random(3, EXPERTS, hidden) / 16)
        self.block.to(rank.device)
        experts.quant_method.process_weights_after_loading(experts)
        experts.quant_method.forward = experts.quant_method.forward_cuda
        self.dispatcher = experts.dispatcher

    def batch(self, tokens, seed=0):
        return random(10 + 2 * seed + self.rank.index, tokens[self.rank.index], self.hidden).to(
            self.rank.device
        )

    def routing(self, x):
        router = self.block.topk
        return router(x, self.block.gate(x)[0]) if len(x) else router.empty_topk_output(x.device)

    def expected(self, x, by_rank=True, ranks=None):
        """With `by_rank`, each rank's share of a token is rounded first. Only the `ranks` have experts."""
        routing, x = self.routing(x), x.cpu()
        ids, weights = routing.topk_ids.cpu(), routing.topk_weights.cpu()
        rows = torch.stack(
            [matmul(silu_and_mul(matmul(x, up)), down) for up, down in zip(self.up, self.down, strict=True)]
        )
        ranks, total = ranks or range(self.rank.size), torch.zeros(x.shape)
        for holders in [[each] for each in ranks] if by_rank else [ranks]:
            share = torch.zeros(x.shape)
            for chosen, weight in zip(ids.T, weights.T, strict=True):
                counts = torch.isin(chosen // self.local, torch.tensor(holders))[:, None]
                share = fma(weight[:, None], rows[chosen, torch.arange(len(x))], share).where(counts, share)
            total += share.bfloat16()
        return total.bfloat16()

    def overlap_two_batches(self, batches, prefill, layers):
        """Runs each batch through this block several times, by SGLang's schedule, with no attention."""

        def enter(state, hidden_states, forward_batch, tbo_subbatch_index):
            state.update({"forward_batch": forward_batch, "tbo_subbatch_index": tbo_subbatch_index})
            state.hidden_states_mlp_input = hidden_states

        def leave(state):
            kept = {name: state.pop(name) for name in ("forward_batch", "tbo_subbatch_index")}
            return {"hidden_states": state.pop("hidden_states_mlp_output"), **kept}

        def nothing(state):
            pass

        layer = type("Qwen3MoeDecoderLayer", (SimpleNamespace,), {})(
            is_layer_sparse=True,
            mlp=self.block,
            self_attn=SimpleNamespace(op_prepare=nothing, op_core=nothing),
            op_comm_prepare_attn=enter,
            op_comm_prepare_mlp=nothing,
            op_comm_postprocess_layer=leave,
        )
        mode = ForwardMode.EXTEND if prefill else ForwardMode.DECODE
        plan = operations_strategy.OperationsStrategy.init_new_tbo([layer] * layers, mode)
        # The last yield of decode ends a layer, so that the model's next operation starts a stage.
        steps = [*plan.operations, lambda state, **output: output]
        unset = "moe_num_token_non_padded tbo_parent_token_range tbo_parent_dp_offset global_dp_buffer_len "
        unset += "tbo_padded_len global_num_tokens_cpu"
        child = SimpleNamespace(
            forward_mode=mode, dp_padding_mode=DpPaddingMode.SUM_LEN, **dict.fromkeys(unset.split())
        )
        inputs = [
            {"hidden_states": x, "forward_batch": child, "tbo_subbatch_index": index}
            for index, x in enumerate(batches)
        ]
        with forward_context(ForwardContext(attn_backend=None)):
            outputs = operations.execute_overlapped_operations(
                inputs, [steps] * 2, [0, plan.tbo_delta_stages]
            )
        return [each["hidden_states"] for each in outputs]
