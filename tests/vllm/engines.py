"""Starts vLLM engines in forked processes, and says what they must answer."""

import contextlib
import multiprocessing
import os
import signal
import socket
import time
import traceback
import types

import pytest
import torch

PATIENCE = 240
ENGINE = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "max_model_len": 512,
    "max_num_batched_tokens": 32,  # So longer prompts take several steps.
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 16 << 20,
    "compilation_config": {"custom_ops": ["none"]},
}
# Each request is the length of its prompt, and of its answer.
REQUESTS = [(5, 6), (70, 4), (17, 5), (40, 2), (9, 3), (300, 2)]


def prompt(length):
    return [(7 * position * position + length) % 250 + 3 for position in range(length)]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def forked(size, body, environment):
    """Runs `body(rank)` in each of `size` children. Gives a function that waits for their results."""
    context, port = multiprocessing.get_context("fork"), str(free_port())

    def child(rank, pipe):
        os.setpgid(0, 0)
        os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        try:
            pipe.send((True, body(rank)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        time.sleep(PATIENCE)  # Its peers may still need it.

    def results(seconds=PATIENCE):
        """It fails with the first child that does. None says that one is still running."""
        answers, deadline = {}, time.monotonic() + seconds
        while waiting := [ours for ours, _ in pipes if ours not in answers]:
            if not (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
                assert seconds < PATIENCE, "a rank gave no answer"
                return None
            succeeded, answers[ready[0]] = ready[0].recv()
            assert succeeded, answers[ready[0]]
        return [answers[ours] for ours, _ in pipes]

    pipes = [context.Pipe() for _ in range(size)]
    children = [context.Process(target=child, args=(rank, pipes[rank][1])) for rank in range(size)]
    for each in children:
        each.start()
    try:
        yield results
    finally:
        for each in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(each.pid, signal.SIGKILL)
            each.kill()
            each.join()


def on_engines(model, body, ranks, environment, **options):
    """Runs `body(llm, data-parallel rank)` on each worker, which holds its own engine."""
    workers = options.get("tensor_parallel_size", 1)

    def start(rank):
        from vllm import LLM

        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks * workers))
        launch = {"data_parallel_size": ranks, "distributed_executor_backend": "external_launcher"}
        return body(
            LLM(model, **ENGINE | launch | {"enable_expert_parallel": ranks > 1} | options), rank // workers
        )

    with forked(ranks * workers, start, environment) as results:
        return results()


def answer(llm, requests):
    """Each request's tokens, and the sum of their log probabilities."""
    from vllm import SamplingParams

    settings = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": 0}
    outputs = llm.generate(
        [{"prompt_token_ids": prompt(length)} for length, _ in requests],
        [SamplingParams(max_tokens=tokens, **settings) for _, tokens in requests],
        use_tqdm=False,
    )
    return {
        request: (list(output.outputs[0].token_ids), output.outputs[0].cumulative_logprob)
        for request, output in zip(requests, outputs, strict=True)
    }


def manager():
    from vllm.model_executor.layers.fused_moe.all2all_utils import get_ep_all2all_manager

    return get_ep_all2all_manager()


def pooled():
    """The end of a pooling model's step, in which vLLM itself asks for no fault."""
    from vllm.v1.worker.gpu.async_utils import AsyncPoolingOutput

    stream = torch.cuda.current_stream()
    return AsyncPoolingOutput(types.SimpleNamespace(), [], [], stream, stream).get_output()


def pass_on(hidden_states):
    """This worker stands for two stages of a pipeline."""
    from vllm.distributed import pp_transport

    sent = {}
    link = types.SimpleNamespace(
        send=lambda tensors, _: sent.update(tensors), recv=lambda _: types.SimpleNamespace(tensors=sent)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_PP_TRANSPORT", "nccl")
        patch.setattr("vllm.distributed.parallel_state._PP", types.SimpleNamespace(world_size=2))
        patch.setattr(pp_transport, "NcclTransport", lambda *_: link)
        transport = pp_transport.create_pp_transport(None, None)
    transport.send({"hidden_states": hidden_states, "counts": torch.ones(1, dtype=torch.int32)}, None)
    return transport.recv(None).tensors["hidden_states"]
