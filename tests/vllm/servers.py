"""Starts `vllm serve` for one rank, and sends it requests."""

import sys
import time

import httpx

from engines import ENGINE, PATIENCE, free_port, prompt


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


class Server:
    def __init__(self):
        self.port = free_port()
        self.client = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", timeout=PATIENCE, trust_env=False
        )

    def is_up(self):
        try:
            return self.client.get("/health").is_success
        except httpx.ConnectError:
            return False

    def status(self):
        return self.client.get("/v1/fault_tolerance/status").json()["engines"][0]

    def answer(self, request):
        length, tokens = request
        body = {"token_ids": prompt(length)}
        body["sampling_params"] = {
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "detokenize": False,
        }
        return self.client.post("/inference/v1/generate", json=body).json()["choices"][0]["token_ids"]

    def run(self, model, rank, ranks, rpc_port, flags):
        """In a child, which then serves until it is killed."""
        from vllm.entrypoints.cli.main import main

        sys.argv = f"""vllm serve {model} --host 127.0.0.1 --port {self.port} --tokens-only
            --disable-uvicorn-access-log
            --data-parallel-size {ranks} --data-parallel-rank {rank} --data-parallel-rpc-port {rpc_port}
            --enable-expert-parallel --enforce-eager --no-enable-prefix-caching
            --enable-eplb --eplb-config.use_async false {flags}
            --kernel-config.enable_jit_warmup false --compilation-config {{"custom_ops":["none"]}}""".split()
        sys.argv += [f"--{name}={value}" for name, value in ENGINE.items() if type(value) is int]
        main()
