"""The gloo group of `ferry bench`."""

import contextlib
import datetime
import fcntl
import os
import socket
from typing import Final

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from .. import Error

_GET_ADDRESS: Final = 0x8915  # SIOCGIFADDR


def open_process_group(url: str, rank: int, ranks: int, timeout: float) -> None:
    """Waits `timeout` for the other ranks."""
    try:
        joined = next(rendezvous(url, rank, ranks, timeout=datetime.timedelta(seconds=timeout)))[0]
        store = PrefixStore("ferry-bench", joined)
        if url == "env://" and os.getenv("LOCAL_WORLD_SIZE") != str(ranks):
            _choose_interface(store, rank, ranks)
    except dist.DistError as error:
        raise Error(
            f"rank {rank} did not meet the others at {os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')} "
            f"({str(error).splitlines()[0]}); check that every task runs and reaches that address, or set "
            "MASTER_ADDR and MASTER_PORT, or raise --timeout"
        ) from None
    # Checking a result can take longer than any wait inside a call.
    patience = datetime.timedelta(seconds=max(timeout, 300))
    store.set_timeout(patience)
    dist.init_process_group("gloo", None, patience, ranks, rank, store)


def _choose_interface(store: Store, rank: int, ranks: int) -> None:
    """Gloo listens where the host's name resolves to. Often that is loopback, which no other host reaches.

    Such a host takes the interface that leads to rank 0's, and that host the one that leads to another.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own or "")
    if os.getenv("GLOO_SOCKET_IFNAME") or _name_leads_outside():
        return
    if own is None:
        addresses = (store.get(f"address/{peer}").decode() for peer in range(ranks))
        own = next((_address_towards(address) for address in addresses if address), None)
    for _, name in socket.if_nameindex():
        with socket.socket() as probe, contextlib.suppress(OSError):
            if (
                socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(40, b"\0"))[20:24])
                == own
            ):
                os.environ["GLOO_SOCKET_IFNAME"] = name


def _name_leads_outside() -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.bind((socket.gethostname(), 0))
        return not probe.getsockname()[0].startswith("127.")
    return False


def _address_towards(host: str) -> str | None:
    """This host's IPv4 address on the route to another, unless that is loopback. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.connect((host, 1))
        address: str = probe.getsockname()[0]
        return None if address.startswith("127.") else address
    return None
