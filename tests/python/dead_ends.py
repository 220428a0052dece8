"""Runs under `two_hosts`. Each host gets a second interface, whose packets vanish.

The first argument is a file for the outcomes. With "ucx" as the second, it tries that transport too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import ferry_ep
from ranks import Rank
from reference import Job

dist.init_process_group("gloo")
rank = Rank(dist.get_rank(), 3, torch.device("cpu"))
if os.environ["LOCAL_RANK"] == "0":
    own, other = (1, 2) if rank.index == 0 else (2, 1)
    commands = f"""link add blind type veth peer name nowhere
        address add 10.79.0.{own}/24 dev blind
        link set nowhere up
        link set blind up
        neighbour add 10.79.0.{other} lladdr 02:00:00:00:00:01 dev blind"""
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    wait = "for _ in $(seq 100); do ip link show blind | grep -q 'state UP' && break; sleep 0.05; done"
    subprocess.run(wait, shell=True, check=True)
dist.barrier()


def network(transport, **variables):
    """The network that an exchange takes, with these variables and no others that name an interface."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = variables.get(name, "")
    try:
        with rank.exchange(transport=transport, timeout=300) as ex:
            Job([4, 4, 4]).round_trip(rank, ex)
            return ex.backend.info.network
    except ferry_ep.Error as error:
        return str(error)


outcomes = {
    "tcp": network("tcp"),
    "gloo": network("tcp", GLOO_SOCKET_IFNAME="absent,cable"),
    "nccl": network("tcp", GLOO_SOCKET_IFNAME="cable", NCCL_SOCKET_IFNAME="bli"),
}
if "ucx" in sys.argv:
    outcomes["ucx"] = network("ucx")
if rank.index == 0:
    Path(sys.argv[1]).write_text(json.dumps(outcomes))
dist.destroy_process_group()
