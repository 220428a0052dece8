"""With the default SMs, calls leave room for kernels that wait on other streams."""

import torch
import torch.distributed as dist

from ranks import ONLY_ON_GPU, on_ranks

SHAPE = {"num_experts": 16, "hidden": 2048, "topk": 4, "max_tokens": 256, "timeout": 5}


class Trip:
    """A round trip on a stream of its own, in which the host waits for nothing."""

    def __init__(self, rank, ex, hooked=False):
        self.ex, self.hooked, self.stream = ex, hooked, torch.cuda.Stream(rank.device)
        self.x = torch.ones(128, 2048, dtype=torch.bfloat16, device=rank.device)
        self.ids = torch.arange(0, 16, 4, device=rank.device).repeat(128, 1)
        rank.wait_for_device()
        # Loading a kernel, or a first allocation, would wait for the parked kernel.
        for _ in range(2):
            self.start()
            self.check()

    def start(self):
        with torch.cuda.stream(self.stream):
            if self.hooked:
                got = self.ex.send_dispatch(self.x, self.ids, capacity=1024).receive()
                self.out = self.ex.send_combine(got.x, got.route).receive()
            else:
                got = self.ex.dispatch(self.x, self.ids, capacity=1024)
                self.out = self.ex.combine(got.x, got.route)

    def check(self):
        with torch.cuda.stream(self.stream):
            self.ex.synchronize()
            assert (self.out == 4).all()


@ONLY_ON_GPU
@on_ranks(2, across=False)
def test_a_rank_with_its_own_gpu_runs_beside_a_parked_kernel(rank):
    alone, _ = dist.new_subgroups(1)
    with rank.exchange(**SHAPE) as both, rank.exchange(group=alone, **SHAPE) as own:
        parked = Trip(rank, both)
        for trip in (Trip(rank, own), Trip(rank, own, hooked=True)):
            if rank.index == 0:
                parked.start()  # It waits for rank 1, which waits at the barrier.
                trip.start()
                trip.check()
                assert not parked.stream.query()
            dist.barrier()
            if rank.index == 1:
                parked.start()
            parked.check()


@ONLY_ON_GPU
@on_ranks(2, across=False)
def test_two_exchanges_may_be_called_in_either_order(rank):
    with rank.exchange(**SHAPE) as first, rank.exchange(**SHAPE) as second:
        for hooked in (False, True):
            trips = [Trip(rank, first, hooked), Trip(rank, second, hooked)]
            for trip in reversed(trips) if rank.index else trips:
                trip.start()
            for trip in trips:
                trip.check()
