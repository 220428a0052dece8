"""`ferry doctor`: whole runs on this machine, and its reports on simulated clusters."""

import copy
import dataclasses
import json
import multiprocessing
import os
import signal
import subprocess
import time

import pytest
import torch

from ferry_ep import Error, _native, cli
from ferry_ep.bench import processes
from ferry_ep.bench.options import Options
from ferry_ep.doctor import bandwidth, host_info, launch, report, rings, store, summary
from ferry_ep.doctor.checks import RankChecks, empty_findings
from ranks import ONLY_ON_GPU, TORCHRUN, on_ranks

SMALL = ["--megabytes", "1", "--timeout", "20"]
OPTIONS = Options("cpu", 2, 16, 64, 8, 4, "uniform", seed=0, calls=1, runs=1, timeout=5.0)


@pytest.fixture
def doctor(pools, gpu_environment, capsys, monkeypatch):
    """Runs the command from this process, whose pools' server has imported torch already."""
    # Before the test changes the environment, which that server would keep.
    pools.give_back(pools.take(2, "cpu", fresh=False), 2, "cpu", reuse=True)
    for name, value in gpu_environment.items():
        monkeypatch.setenv(name, value)

    def run(*arguments):
        status = cli.main(["doctor", "--json", *SMALL, *arguments])
        result = json.loads(capsys.readouterr().out)
        assert status == (0 if result["ok"] else 1)
        return result

    return run


def found(result, severity):
    return [problem for problem in result["problems"] if problem["severity"] == severity]


def test_a_healthy_machine(doctor, device, monkeypatch):
    monkeypatch.setenv("FERRY_PUHS", "on")
    monkeypatch.setenv("FERRY_PUSH", "off")
    result = doctor("--device", device, "--ranks=3", "--ranks-per-node=2", "--transport=libfabric:tcp")
    assert (result["ok"], result["skipped"], found(result, "error")) == (True, [], [])
    assert (result["exchange"]["nodes"], result["exchange"]["verified"]) == ([0, 0, 1], True)
    assert result["exchange"]["rings_verified"]
    assert all(path.startswith("tcp (lo)") for path in result["exchange"]["networks"])
    pairs = {(pair["source"], pair["target"]): pair for pair in result["pairs"]}
    assert [pair for pair in pairs if not pairs[pair]["across_nodes"]] == [(0, 1), (1, 0)]
    assert len(pairs) == 6
    assert all(pair["verified"] and pair["gb_per_s"] > 0 for pair in pairs.values())

    link = result["link"]
    assert [(each["source"], each["target"]) for each in link] == [(0, 0), (0, 1), (1, 1), (1, 0), (2, 2)]
    assert all(each["verified"] and each["read_gb_per_s"] > 0 for each in link)
    shares = device == "cuda" and torch.cuda.device_count() == 1
    assert ("share a GPU, so they measure no link" in report.text(result)) == shares

    (host,) = result["hosts"]
    assert [entry["nics"]["libfabric:tcp"] for entry in host["nic_map"]] == [["lo"]] * 3
    assert all((entry["gpu"] is not None) == (device == "cuda") for entry in host["nic_map"])
    assert all(each["usable"] != bool(each["reason"]) for each in host["transports"])
    assert {"name": "FERRY_PUSH", "value": "off", "is_set": True, "ranks": [0, 1, 2]} in result["settings"]
    assert "unset it, or see FERRY_PUSH" in [each["remedy"] for each in found(result, "warning")]
    assert "Nodes: ranks 0-1; rank 2" in report.text(result)


def test_failing_steps_are_reported_with_the_rest(doctor, monkeypatch):
    monkeypatch.setenv("FERRY_JIT", "fast")
    result = doctor("--device", "cpu", "--ranks", "2")
    setting, set_up = found(result, "error")
    assert (setting["what"], setting["ranks"]) == ('FERRY_JIT is "fast"', [0, 1])
    assert setting["remedy"] == "unset it or use one of off, on"
    assert set_up["what"].startswith("set-up: ")
    assert (result["ok"], result["exchange"]) == (False, None)
    assert "bandwidth" in result["skipped"]
    assert result["hosts"][0]["transports"]
    assert "Errors: 2." in report.text(result)


def test_a_missing_gpu_is_a_finding(doctor, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = doctor("--device", "cuda", "--ranks", "1")
    (problem,) = found(result, "error")
    assert problem["what"].startswith("device: --device is cuda, but ")
    assert result["hosts"][0]["gpus"]["why_none"]


def test_doctor_under_torchrun(python, device):
    text = python(*TORCHRUN, "-m", "ferry_ep", "doctor", "--device", device, *SMALL).stdout
    assert text.count("Errors: 0.") == text.count("match plain torch") == text.count("(ranks 0-1)") == 1


@ONLY_ON_GPU
@on_ranks(1)
def test_gpus_are_described_as_the_driver_describes_them(rank):
    query = ["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader"]
    addresses = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.upper()
    gpus = host_info.gpus()["visible"]
    assert len(gpus) == torch.cuda.device_count()
    for index, gpu in enumerate(gpus):
        truth = torch.cuda.get_device_properties(index)
        assert (gpu["name"], gpu["sms"]) == (truth.name, truth.multi_processor_count)
        assert gpu["architecture"] == f"SM{truth.major}{truth.minor}"
        assert gpu["pci"].upper() in addresses
        for peer, link in enumerate(gpu["peers"]):
            assert (
                link == "self"
                if peer == index
                else (link != "none") == torch.cuda.can_device_access_peer(index, peer)
            )


def crash(_):
    os.kill(os.getpid(), signal.SIGTERM)


def hang(_):
    time.sleep(60)


def run_checks_until(fault, info, address, pipe):
    if info.rank == 1:
        RankChecks._find_transports = fault
    RankChecks(OPTIONS, info, address, pipe.send).run()


@pytest.mark.parametrize(
    ("fault", "words"), [(crash, "ended by signal 15"), (hang, "made no progress for 1 s")]
)
@pytest.mark.usefixtures("doctor")
def test_a_lost_rank_is_named_with_its_step(tmp_path, fault, words):
    address = store.StoreAddress(str(tmp_path / "store"), 2, 30)
    probes = []
    for info in processes.ranks_on_this_host(OPTIONS):
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            probes.append(
                launch.Probe(
                    info.rank, processes.start(run_checks_until, {}, fault, info, address, theirs), ours
                )
            )
    healthy, lost = probes
    for _ in range(20):
        if lost.findings["running"] == "transports" or not lost.pipe.poll(60):
            break
        lost.findings, lost.last_update = lost.pipe.recv(), time.monotonic()
    launch.monitor([lost], 1 if fault is hang else 60, address.connect().abort)
    launch.monitor([healthy], 120, lambda: None)

    result = summary.summarize(OPTIONS, {probe.rank: probe.findings for probe in probes})
    (problem,) = found(result, "error")
    assert (problem["ranks"], result["ok"], result["skipped"][0]) == ([1], False, "set-up")
    assert problem["what"].startswith("transports: ")
    assert words in problem["what"]
    lost.process.join(10)
    assert not lost.process.is_alive()


def test_a_missing_rank_is_named(tmp_path):
    address = store.StoreAddress(str(tmp_path / "store"), 4, 0.05)
    address.connect().put("gather/1", 1, None)
    with pytest.raises(Error, match=r"ranks 2-3 did not answer within 0\.05 s"):
        address.connect().all_gather(0, None)


class CorruptingExchange:
    """An exchange that changes one element of what rank 1 receives."""

    def __init__(self, exchange, rank):
        self.exchange, self.rank = exchange, rank

    def __getattr__(self, name):
        return getattr(self.exchange, name)

    def dispatch(self, *arguments, **options):
        got = self.exchange.dispatch(*arguments, **options)
        if self.rank == 1 and len(got.x):
            got.x[-1, -1] += 1
        return got


@on_ranks(2, across=False)
def test_wrong_rows_are_noticed(rank):
    session = processes.Session(dataclasses.replace(OPTIONS, timeout=20), rank.device, rank.index, 0)
    with session.exchange(None) as exchange:
        corrupting = CorruptingExchange(exchange, rank.index)
        assert session.verifier(64).round_trip(corrupting)[2]["dispatch"] == (rank.index == 0)
        timer = bandwidth.PairTimer(session, corrupting)
        (mine,) = filter(None, (timer.run(0, 1), timer.run(1, 0)))
        assert (mine["target"], mine["verified"]) == (rank.index, rank.index == 0)


class StaleExchange:
    """An exchange whose rank 1 gets its previous rows again, if they fit, from the ninth dispatch on."""

    def __init__(self, exchange, rank):
        self.exchange, self.rank, self.received = exchange, rank, []

    def __getattr__(self, name):
        return getattr(self.exchange, name)

    def dispatch(self, *arguments, **options):
        got = self.exchange.dispatch(*arguments, **options)
        self.received.append(got.x.clone())
        if self.rank == 1 and len(self.received) > 8 and self.received[-2].shape == got.x.shape:
            got.x.copy_(self.received[-2])
        return got


@on_ranks(2, across=False)
def test_rows_that_go_stale_in_a_long_run_are_noticed(rank):
    session = processes.Session(dataclasses.replace(OPTIONS, timeout=20), rank.device, rank.index, 0)
    with session.exchange(None) as exchange:
        stale = StaleExchange(exchange, rank.index)
        check = rings.RingCheck(session, stale)
        assert check.small_batches() == ([1] if rank.index == 0 else [])
        assert [check.large_batch(1 - rank.index) for _ in range(2)] == [True, rank.index == 1]
        assert stale.received[-1].nbytes > exchange.window_bytes


def test_rings_are_wrapped_to_every_neighbour_and_every_node():
    nodes = [0, 1, 0, 0, 2, 2]
    for rank, node in enumerate(nodes):
        targets = rings.choose_targets(nodes, rank)
        assert len(targets) == 4
        assert {other for other in range(6) if nodes[other] == node} <= {rank, *targets}
        assert {nodes[target] for target in targets} >= {0, 1, 2} - {node}


def test_a_large_group_tries_every_link_and_nic_both_ways():
    nodes = [0] * 8 + [1] * 8 + [2] * 3
    pairs = bandwidth.choose_pairs(nodes)
    assert len(pairs) < 3 * len(nodes)
    for across in (False, True):
        alike = [pair for pair in pairs if (nodes[pair[0]] != nodes[pair[1]]) == across]
        assert {source for source, _ in alike} == {target for _, target in alike} == set(range(len(nodes)))


def nic(name):
    return {
        "name": name,
        "pci": "",
        "gigabits": 400.0,
        "rdma": True,
        "device_memory": True,
        "by_default": True,
    }


def test_nics_are_mapped_as_the_library_maps_them(monkeypatch):
    def rails(**variables):
        for name in ("FERRY_NICS", "NCCL_IB_HCA"):
            monkeypatch.setenv(name, variables.get(name, ""))
        return host_info.rails({"nics": [nic(f"mlx5_{index}") for index in range(4)]}, ["", ""], 1)

    assert rails()["nics"] == ["mlx5_2", "mlx5_3"]
    assert rails(NCCL_IB_HCA="=mlx5_0:1,mlx5_1:1")["nics"] == ["mlx5_1"]
    assert rails(FERRY_NICS="mlx5_3;mlx5_0")["nics"] == ["mlx5_0"]
    assert 'no NIC is called "eth9"' in rails(FERRY_NICS="eth9")["problem"]


def link_costs(source, target, **changes):
    times = {"load_ns": 250.0 if source == target else 1800.0, "idle_fence_ns": 600.0, "fence_ns": 2400.0}
    rates = {"read_gb_per_s": 31.0, "write_gb_per_s": 52.0}
    ends = {"source": source, "target": target, "same_gpu": source == target, "verified": True}
    return ends | times | rates | changes


def healthy_cluster():
    """The findings of two hosts, each with two GPUs and their NICs."""
    addresses = ["0000:1b:00.0", "0000:9c:00.0"]
    gpu = {"name": "A GPU", "architecture": "SM90", "sms": 132, "memory_bytes": 80 << 30, "why_no_rdma": ""}
    links = [["self", "nvlink"], ["nvlink", "self"]]
    common = {
        "running": None,
        "settings": {"known": _native.settings(), "unknown": {}},
        "limits": host_info.limits()
        | {"locked_bytes": None, "cap_ipc_lock": False, "shm_free_bytes": 1 << 30},
        "gpus": {
            "visible": [
                gpu | {"pci": pci, "peers": peers} for pci, peers in zip(addresses, links, strict=True)
            ],
            "why_none": "",
            "host_has_driver": True,
            "torch_can_use": True,
        },
        "rendezvous": {"hosts": 2},
        "transports": [
            {"name": "libfabric:verbs", "usable": True, "reason": "", "nics": [nic("a"), nic("b")]}
        ],
        "round trip": {"dispatch": True, "combine": True},
    }
    findings = {}
    for rank in range(4):
        host, index = divmod(rank, 2)
        rails = {"libfabric:verbs": {"nics": ["ab"[index]], "far": [], "problem": ""}}
        pair = {"target": rank, "gb_per_s": 40.0, "verified": True}
        findings[rank] = empty_findings() | copy.deepcopy(common)
        findings[rank] |= {
            "host": host_info.host() | {"name": f"host{host}", "id": host, "built_with_cuda": True},
            "device": {"index": index, "pci": addresses[index], "mps": False},
            "topology": {"why_unknown": "", "rdma_devices": ["a", "b"], "rails": rails},
            "set-up": {"nodes": [0, 0, 1, 1], "network": "verbs (a), straight into the window"},
            "pairs": [
                pair | {"source": other, "across_nodes": other // 2 != host}
                for other in range(4)
                if other != rank
            ],
            "link": [link_costs(rank, rank), link_costs(rank, rank ^ 1)],
        }
    return findings


def summarize(findings):
    return summary.summarize(dataclasses.replace(OPTIONS, device="cuda", ranks=4), findings)


def test_hosts_that_are_alike_are_shown_once():
    result = summarize(healthy_cluster())
    assert (result["ok"], result["problems"]) == (True, [])
    text = report.text(result)
    assert "Hosts host0 (ranks 0-1), host1 (ranks 2-3)" in text
    assert text.count("NVLink") == 2
    assert ["1", "0000:9c:00.0", "b"] in [line.split() for line in text.splitlines()]


def test_the_links_costs_are_shown_beside_those_of_own_memory():
    def lines(**changes):
        return [" ".join(line.split()) for line in report.text(summarize(findings) | changes).splitlines()]

    findings = healthy_cluster()
    assert {"own (median) 250 600 2400 31.0 52.0", "3 to 2 1800 600 2400 31.0 52.0"} <= set(lines())
    assert "3 to 2 1800 31.0 52.0" in lines(device="cpu")
    assert not any("share a GPU" in line for line in lines())
    findings[3]["link"][1]["same_gpu"] = True
    assert "Pairs among ranks 2-3 share a GPU, so they measure no link." in lines()

    findings[0]["link"] += [link_costs(0, 1)] * 16 + [link_costs(0, 1, load_ns=9000.0, read_gb_per_s=4.0)]
    assert "next rank's (median) 1800 600 2400 31.0 52.0" in lines()
    assert "next rank's (worst) 9000 600 2400 4.0 52.0" in lines()


@pytest.mark.parametrize(
    ("path", "value", "severity", "ranks", "what", "remedy"),
    [
        (("gpus", "visible", 1, "peers", 0), "none", "warning", [3], "no peer access to 0000:1b", "ACS"),
        (("gpus", "torch_can_use"), False, "warning", [3], "torch cannot use", "CUDA build"),
        (("device", "pci"), "0000:1b:00.0", "warning", [2, 3], "without MPS", "mps-control"),
        (("limits", "locked_bytes"), 8 << 20, "warning", [3], "limited to 8 MiB", "ulimit -l"),
        (("limits", "shm_free_bytes"), 40 << 20, "warning", [3], "/dev/shm", "--shm-size"),
        (("transports",), [], "warning", [3], "RDMA devices a, b", "libfabric:verbs"),
        (("topology", "why_unknown"), "no sysfs; mount it", "warning", [3], "no sysfs", "mount it, or"),
        (
            ("topology", "rails", "libfabric:verbs", "far"),
            ["b"],
            "warning",
            [3],
            "no CPU socket",
            "FERRY_NICS",
        ),
        (("topology", "rails", "libfabric:verbs", "problem"), "no c; use a", "warning", [3], "no c", "use a"),
        (("set-up", "network"), "tcp (eth0), through host memory", "warning", [3], "over TCP", "RDMA"),
        (("set-up", "network"), "verbs (b), through host memory", "warning", [3], "host memory", "peermem"),
        (("pairs", 0, "gb_per_s"), 4.0, "warning", [0, 3], "0 to 3 (4)", "cables"),
        (("pairs", 0, "verified"), False, "error", [3], "rows from rank 0", "do not use"),
        (("link", 1, "verified"), False, "error", [3], "memory of rank 2", "do not use"),
        (("rings",), [1], "error", [3], "rows to rank 1 and back", "do not use"),
        (("round trip", "combine"), False, "error", [3], "wrong data in the combine", "do not use"),
        (("host", "ferry"), "9.9", "error", [0, 1, 2, 3], "9.9 on rank 3", "the same"),
        (("failures", "rendezvous"), "refused", "error", [3], "rendezvous: refused", "MASTER_ADDR"),
    ],
)
def test_each_problem_has_its_ranks_and_a_remedy(path, value, severity, ranks, what, remedy):
    findings = healthy_cluster()
    holder = findings[3]
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    result = summarize(findings)
    (problem,) = result["problems"]
    assert (problem["severity"], problem["ranks"], result["ok"]) == (severity, ranks, severity != "error")
    assert what in problem["what"]
    assert remedy in problem["remedy"]
    assert f"{severity.upper()} on " in report.text(result)


def test_a_report_survives_the_loss_of_any_step_or_rank():
    for step in healthy_cluster()[0].keys() - empty_findings().keys() - {"rendezvous"}:
        for ranks in ([0], range(4)):
            findings = healthy_cluster()
            for rank in ranks:
                del findings[rank][step]
            assert "Errors: 0." in report.text(summarize(findings))
    findings = healthy_cluster()
    del findings[2]
    (problem,) = summarize(findings)["problems"]
    assert (problem["what"], problem["ranks"]) == ("no report arrived", [2])
    assert "slowest" in report.text(summarize(findings))
