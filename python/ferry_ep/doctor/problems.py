"""The rules that turn the ranks' findings into problems, each with a remedy.

An error is something that failed or will fail. A warning costs speed, or fails only in some uses.
"""

import functools
import statistics
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from .checks import Findings
from .formatting import PAIR_KINDS, format_bytes, format_ranks

# The message buffers of a rank take 176 MB among 8 nodes, and seldom more than this.
_ENOUGH_LOCKED_BYTES: Final = 1 << 30
_ENOUGH_SHM_BYTES_PER_RANK: Final = 32 << 20
_SLOW_FRACTION: Final = 0.5

_REMEDIES: Final = {
    "rendezvous": "check that every host reaches MASTER_ADDR at MASTER_PORT, and that it runs this command",
    "device": "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu",
}
_DEFAULT_REMEDY: Final = "fix any problem above first, and then read standard error with FERRY_LOG=debug"


class Problem(NamedTuple):
    severity: str
    what: str
    remedy: str


_error: Final = functools.partial(Problem, "error")
_warning: Final = functools.partial(Problem, "warning")


def _from_message(severity: str, message: str, otherwise: str = _DEFAULT_REMEDY) -> Problem:
    """Splits one of Ferry's error messages, which have their remedy after a semicolon."""
    what, _, remedy = message.partition("; ")
    return Problem(severity, what, remedy or otherwise)


def _settings(findings: Findings) -> Iterator[Problem]:
    for setting in findings["settings"]["known"]:
        if setting["problem"]:
            yield _from_message("error", setting["problem"])
    for name, nearest in findings["settings"]["unknown"].items():
        yield _warning(f"{name} is not a setting, and has no effect", f"unset it, or see {nearest}")


def _gpus(findings: Findings) -> Iterator[Problem]:
    gpus = findings["gpus"]
    if gpus["visible"] and not gpus["torch_can_use"]:
        yield _warning("the host has GPUs, but this torch cannot use them", "install a CUDA build of torch")
    elif gpus["why_none"] and (gpus["host_has_driver"] or gpus["torch_can_use"]):
        built = findings.get("host", {}).get("built_with_cuda")
        yield _warning(
            f"the host has a GPU driver, but Ferry can use no GPU: {gpus['why_none']}",
            "check nvidia-smi, the driver's version and CUDA_VISIBLE_DEVICES"
            if built
            else "install Ferry again, with nvcc 12.8 or later on the PATH",
        )


def _peers(findings: Findings, host_findings: list[Findings]) -> Iterator[Problem]:
    device, visible = findings["device"], findings.get("gpus", {}).get("visible")
    if not (device["pci"] and visible):
        return
    in_use = [each["device"]["pci"] for each in host_findings if "device" in each]
    if in_use.count(device["pci"]) > 1 and not device["mps"]:
        yield _warning(
            "ranks share a GPU without MPS, so they take turns and each wait costs milliseconds",
            "start one rank for each GPU, or run nvidia-cuda-mps-control -d",
        )
    links = zip(visible, visible[device["index"]]["peers"], strict=True)
    if cut_off := [gpu["pci"] for gpu, link in links if link == "none" and gpu["pci"] in in_use]:
        yield _warning(
            f"its GPU has no peer access to {', '.join(cut_off)}, so rows between them take the network",
            "turn off PCIe ACS or set iommu=pt, and on NVSwitch start the fabric manager; "
            "nvidia-smi topo -p2p r shows the result",
        )


def _rdma_nics(findings: Findings) -> set[str]:
    return {nic["name"] for each in findings.get("transports", []) for nic in each["nics"] if nic["rdma"]}


def _limits(findings: Findings, host_findings: list[Findings]) -> Iterator[Problem]:
    limits = findings["limits"]
    locked = limits["locked_bytes"]
    has_rdma = _rdma_nics(findings) or findings.get("topology", {}).get("rdma_devices")
    if has_rdma and locked is not None and locked < _ENOUGH_LOCKED_BYTES and not limits["cap_ipc_lock"]:
        yield _warning(
            f"locked memory is limited to {format_bytes(locked)}, and RDMA locks the message buffers",
            "raise ulimit -l to unlimited (Docker: --ulimit memlock=-1); `ferry plan` gives the need",
        )
    if limits["shm_free_bytes"] < _ENOUGH_SHM_BYTES_PER_RANK * len(host_findings):
        yield _warning(
            f"/dev/shm has less than {format_bytes(_ENOUGH_SHM_BYTES_PER_RANK)} free for each rank, which "
            "Ferry's windows do not need, but transports over shared memory do",
            "clear it or enlarge it (Docker: --shm-size=1g)",
        )


def _network(findings: Findings) -> Iterator[Problem]:
    topology, rdma = findings["topology"], _rdma_nics(findings)
    if topology["rdma_devices"] and not rdma:
        yield _warning(
            f"no transport can use the RDMA devices {', '.join(topology['rdma_devices'])}",
            "install what libfabric:efa, libfabric:verbs or nixl lacks, as the list of transports says",
        )
    if topology["why_unknown"] and len(rdma) > 1:
        cause = _from_message("warning", topology["why_unknown"], "mount /sys")
        yield _warning(
            f"the topology is unknown, so a GPU may get a far NIC: {cause.what}",
            f"{cause.remedy}, or name each GPU's NICs in FERRY_NICS",
        )
    rails = list(topology["rails"].values())
    # FERRY_NICS names the NICs of one transport, so the others may well not know them.
    if rails and all(each["problem"] for each in rails):
        yield _from_message("warning", rails[0]["problem"])
    if far := sorted({name for each in rails for name in each["far"] if name in rdma}):
        yield _warning(
            f"its GPU shares no CPU socket with its NICs {', '.join(far)}",
            "give the job a NIC beside each GPU, or name nearer ones in FERRY_NICS",
        )


def _path(findings: Findings) -> Iterator[Problem]:
    path = findings["set-up"]["network"]
    if path.startswith("tcp ") and findings["rendezvous"]["hosts"] > 1:
        yield _warning(
            "rows between hosts go over TCP",
            "for speed, make a transport with RDMA usable on every host, and leave the transport at auto",
        )
    elif (
        "host memory" in path
        and findings["device"]["pci"]
        and _rdma_nics(findings)
        and not path.startswith(("tcp ", "shm "))
    ):
        gpu = findings["gpus"]["visible"][findings["device"]["index"]] if "gpus" in findings else {}
        yield _warning(
            "rows between nodes pass through host memory"
            + (f": {why}" if (why := gpu.get("why_no_rdma")) else ""),
            "load nvidia-peermem or use a driver with dmabuf, and leave FERRY_GPU_DIRECT unset; "
            "set-up prints the cause on standard error",
        )


def _results(findings: Findings) -> Iterator[Problem]:
    wrong = [f"the {call}" for call, correct in findings.get("round trip", {}).items() if not correct]
    wrong += [
        f"the rows from rank {pair['source']}" for pair in findings.get("pairs", []) if not pair["verified"]
    ]
    wrong += [f"a long run of rows to rank {target} and back" for target in findings.get("rings", [])]
    wrong += [
        f"the memory of rank {costs['target']}" for costs in findings.get("link", []) if not costs["verified"]
    ]
    for what in wrong:
        yield _error(
            f"wrong data in {what}",
            "do not use this set-up; check for ECC errors, PCIe ACS and the IOMMU, try FERRY_GPU_DIRECT=off, "
            "and report it with the output of `ferry doctor --json`",
        )
    for step, message in findings["failures"].items():
        problem = _from_message("error", message, _REMEDIES.get(step, _DEFAULT_REMEDY))
        yield problem._replace(what=f"{step}: {problem.what}")


def of_rank(findings: Findings, host_findings: list[Findings]) -> Iterator[Problem]:
    """`host_findings` covers all ranks of the host. Causes are listed before their effects."""
    if "settings" in findings:
        yield from _settings(findings)
    if "gpus" in findings:
        yield from _gpus(findings)
    if "device" in findings:
        yield from _peers(findings, host_findings)
    if "limits" in findings:
        yield from _limits(findings, host_findings)
    if "topology" in findings:
        yield from _network(findings)
    if "set-up" in findings:
        yield from _path(findings)
    yield from _results(findings)


def of_group(
    ranks: int, findings: dict[int, Findings], pairs: list[dict[str, Any]]
) -> Iterator[tuple[Problem, list[int]]]:
    """Yields each problem that involves several ranks, with those ranks."""
    if silent := [rank for rank in range(ranks) if rank not in findings]:
        yield _error("no report arrived", _REMEDIES["rendezvous"]), silent

    versions: dict[str, list[int]] = {}
    for rank, each in findings.items():
        if "host" in each:
            versions.setdefault(each["host"]["ferry"], []).append(rank)
    if len(versions) > 1:
        found = ", ".join(f"{version} on {format_ranks(where)}" for version, where in versions.items())
        what = f"the versions of Ferry differ: {found}"
        yield _error(what, "install the same one on every host"), sorted(findings)

    for across, remedy in (
        (False, "check the link's width and state (nvidia-smi nvlink -s, lspci -vv), and for other jobs"),
        (True, "check both ranks' NICs and cables, FERRY_NICS, and that each proxy thread has a core"),
    ):
        alike = [pair for pair in pairs if pair["across_nodes"] == across]
        usual = statistics.median(pair["gb_per_s"] for pair in alike) if alike else 0
        if slow := [pair for pair in alike if pair["gb_per_s"] < _SLOW_FRACTION * usual]:
            named = ", ".join(
                f"{pair['source']} to {pair['target']} ({pair['gb_per_s']:.3g})" for pair in slow
            )
            what = (
                f"some pairs reach under half of the median {PAIR_KINDS[across]}, {usual:.3g} GB/s: {named}"
            )
            yield _warning(what, remedy), sorted({pair[end] for pair in slow for end in ("source", "target")})
