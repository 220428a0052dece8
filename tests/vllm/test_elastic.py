"""vLLM's elastic expert parallelism on the native back end: two servers become three, and then two again."""

import concurrent.futures
import contextlib
import os
import types

import pytest
import torch.distributed as dist

from engines import ENGINE, REQUESTS, forked, free_port
from servers import Server, until

ON_REQUEST = pytest.mark.skipif(
    "FERRY_TEST_ELASTIC" not in os.environ, reason="FERRY_TEST_ELASTIC is not set"
)
FLAGS = "--enable-elastic-ep --elastic-ep-max-dp-size 3"


def allow_scaling_on_cpu(handshake_port):
    """vLLM moves the weights with NCCL there. Here they go through the groups' stores."""
    from vllm.distributed import stateless_coordinator
    from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.distributed.elastic_ep import elastic_execute, external_elastic_ep
    from vllm.distributed.eplb import eplb_communicator, eplb_state

    construct = CpuCommunicator.__init__

    def construct_stateless(self, tcp_store_group=None, **arguments):
        if tcp_store_group is None:
            return construct(self, **arguments)
        DeviceCommunicatorBase.__init__(self, **arguments)
        self.dist_module, self.store, self.supports_tensor_dict = dist, tcp_store_group, False
        return None

    def move(group, transfers):
        """Each transfer is whether to send, a tensor and a peer."""
        for sends, tensor, peer in sorted(transfers, key=lambda each: not each[0]):
            group.send_obj(tensor, peer) if sends else tensor.copy_(group.recv_obj(peer))

    class StoreCommunicator(eplb_communicator.TorchDistGlooStagedEplbCommunicator):
        def execute(self):
            move(self._cpu_group, [(kind == "send", tensor, peer) for kind, tensor, peer in self._ops])
            self._ops.clear()

    CpuCommunicator.__init__ = construct_stateless
    CpuCommunicator.batch_isend_irecv = lambda self, operations: move(
        self.store, [(each.op is dist.isend, each.tensor, each.group_peer) for each in operations]
    )
    stateless_coordinator.CudaCommunicator = CpuCommunicator
    for name in ("kernel_warmup", "lock_workspace", "unlock_workspace"):
        setattr(elastic_execute, name, lambda *_, **__: None)
    # vLLM would listen at its first port again, which the forked engines still hold.
    external_elastic_ep.get_engine_client_zmq_addr = lambda *_: f"tcp://127.0.0.1:{handshake_port}"
    eplb_state.create_eplb_communicator = lambda group, *_, **__: StoreCommunicator(group.tcp_store_group)


def test_the_api_server_lets_running_requests_end_before_it_scales(model):
    def body(_):
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.engine.core_client import DPAsyncMPClient

        options = {"enable_expert_parallel": True, "enable_eplb": True, "enable_elastic_ep": True}
        arguments = EngineArgs(
            model, data_parallel_size=2, eplb_config={"use_async": False}, **ENGINE | options
        )
        client = types.SimpleNamespace(vllm_config=arguments.create_engine_config())
        return DPAsyncMPClient._eep_commit_pause_mode(client)

    with forked(1, body, {"FERRY_VLLM": "1"}) as results:
        assert results() == ["wait"]


@ON_REQUEST
def test_servers_scale_up_and_down_while_they_answer(model, control):
    servers, ports = [Server() for _ in range(3)], {2: free_port(), 3: free_port()}

    def start(first, ranks, **environment):
        def serve(index):
            allow_scaling_on_cpu(ports[3])
            servers[first + index].run(model, first + index, ranks, ports[ranks], FLAGS)

        return stack.enter_context(forked(ranks - first, serve, {"FERRY_VLLM": "1"} | environment))

    def scale(ranks, members):
        order = {"new_data_parallel_size": ranks}
        return [clients.submit(each.client.post, "/scale_elastic_ep", json=order) for each in members]

    def check_answers(members):
        answers = clients.map(Server.answer, members, REQUESTS)
        assert list(answers) == [control[request][0] for request in REQUESTS[: len(members)]]

    with concurrent.futures.ThreadPoolExecutor(8) as clients, contextlib.ExitStack() as stack:
        results = start(0, 2)
        until(lambda: results(0.1) or all(server.is_up() for server in servers[:2]))
        check_answers(servers[:2])

        orders = scale(3, servers[:2])
        new_results = start(2, 3, VLLM_ELASTIC_EP_SCALE_UP_LAUNCH="1")
        check_answers(servers[:2])  # While the new worker prepares.
        until(lambda: results(0.1) or new_results(0.1) or all(order.done() for order in orders))
        assert all(order.result().is_success for order in orders)
        until(servers[2].is_up)
        check_answers(servers)

        assert all(order.result().is_success for order in scale(2, servers))
        check_answers(servers[:2])
