"""The installed package and the `ferry` command, from outside."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import ferry_ep
from ferry_ep import cli
from ferry_ep.bench import inputs, options, report, verify
from ranks import TORCHRUN

SMALL = ["--tokens", "40", "--calls", "1", "--runs", "1"]


def test_module_needs_no_torch_nccl_nvshmem_or_cuda_library(python):
    script = f"""
import importlib.util
spec = importlib.util.spec_from_file_location("_native", {ferry_ep._native.__file__!r})
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
config = native.Config()
config.device = "cpu"
exchange = native.Exchange(0, 1, lambda mine: [mine], config)
print(open("/proc/self/maps").read())
"""
    libraries = [os.path.basename(word) for word in python("-c", script).stdout.split() if "/" in word]
    assert "memfd:ferry-window" in libraries
    assert not [
        name for name in libraries if name.startswith(("libtorch", "libnccl", "libnvshmem", "libcuda"))
    ]


def test_bench_prints_one_verified_object(python, device):
    done = python(
        "-m", "ferry_ep", "bench", "--device", device, "--ranks", "3", "--routing", "skewed", "--json", *SMALL
    )
    result = json.loads(done.stdout)
    assert (result["verified"], result["device"], result["ranks"]) == (True, device, 3)
    assert result["window_bytes"] > 0
    assert len(result["operations"]) == 9
    for operation in result["operations"]:
        assert min(operation["us"], operation["baseline_us"], operation["link_bytes"]) > 0
        per_sm = result["num_sms"] and pytest.approx(operation["gb_per_s"] / result["num_sms"], abs=0.01)
        assert operation["gb_per_s_per_sm"] == per_sm
    assert "[9/9]" in done.stderr


def test_bench_times_local_passes_apart(python, device, monkeypatch):
    monkeypatch.setenv("FERRY_LOCAL_PASS", "on")
    shape = ["--tokens", "1100", "--hidden", "128", "--experts", "16", "--calls", "1", "--runs", "1"]
    done = python(
        "-m", "ferry_ep", "bench", "--device", device, "--ranks=2", "--no-baseline", "--json", *shape
    )
    result = json.loads(done.stdout)
    assert result["verified"]
    for each in result["operations"]:
        if each["name"].startswith("direct"):
            assert (each["pass_us"], each["own_gpu_us"]) == (0, each["us"])
        elif each["name"] != "combine fp8 by rank":
            assert min(each["pass_us"], each["pass_alone_us"]) > 0
            own = each["us"] - each["pass_us"] + each["pass_alone_us"]
            assert each["own_gpu_us"] == pytest.approx(own, abs=0.2)
    assert "own GPU us" in report.table(result)


@pytest.mark.parametrize("nodes", [1, 2])
def test_decode_bench(python, device, nodes):
    where = ["--device", device, "--ranks", str(2 * nodes), "--ranks-per-node=2", "--transport=libfabric:tcp"]
    shape = ["--hidden", "520", "--experts", "16", *SMALL]
    result = json.loads(python("-m", "ferry_ep", "bench", "--decode", "--json", *where, *shape).stdout)
    halves, trips = result["halves"], result["round_trips"]
    assert (result["verified"], result["nodes"], len(halves)) == (True, nodes, 3 if nodes == 1 else 0)
    assert [trip["tokens"] for trip in trips] == sorted([1, 16, 40] * nodes)
    assert all(min(each["send_us"], each["receive_us"], each["link_bytes"]) > 0 for each in halves)
    assert all(trip["us"] > 0 and (trip["net_bytes"] > 0) == (nodes > 1) for trip in trips)
    assert report.table(result).count(" ok\n") == len(halves) + len(trips)


def test_bench_under_torchrun(python, device):
    shape = ["--preset", "gpt-oss", "--routing", "group-limited", *SMALL]
    table = python(*TORCHRUN, "-m", "ferry_ep", "bench", "--device", device, *shape).stdout
    assert "hidden 2880, 128 experts, top-4" in table
    assert table.count(" ok\n") == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", "0"], "ranks is 0; use a value from 1 to 1024"),
        (["--tokens", "-1"], "--tokens is -1"),
        (["--topk", "9", "--experts", "8"], "--topk is 9"),
        (["--experts", "9000"], "num_experts is 9000"),
        (["--transport", "pigeon"], '--transport is "pigeon"'),
        (["--tokens", "0", "--plot", "a.png"], "nothing to draw"),
        (["--link-delay", "-1"], "--link-delay is -1"),
        (["--link-delay", "2"], "the ranks are on CPU"),
    ],
)
def test_bench_rejects_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--device", "cpu", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("value", "message"), [("2", "--link-delay is 2"), ("2x", 'LINK_DELAY is "2x"')])
def test_bench_takes_the_link_delay_of_the_environment(capsys, monkeypatch, value, message):
    monkeypatch.setenv("FERRY_LINK_DELAY", value)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--device", "cpu"])
    assert message in capsys.readouterr().err


def bench_options(routing="uniform", ranks=1):
    return options.Workload("cpu", ranks, 500, 16, 64, 8, routing, seed=0)


def test_bench_routings():
    def ids(routing):
        return inputs.make_inputs(bench_options(routing), 0, torch.device("cpu")).topk_idx

    assert max(len(groups.unique()) for groups in ids("group-limited") // 8) == 4
    assert max(len(groups.unique()) for groups in ids("uniform") // 8) > 4
    assert (ids("skewed") == 0).sum() > 5 * (ids("skewed") == 63).sum()


class SingleRank:
    Get_rank, Get_size, allgather = (lambda _: 0), (lambda _: 1), (lambda _, mine: [mine])


@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_bench_notices_one_wrong_element(layout):
    verifier = verify.Verifier(bench_options(), 0, torch.device("cpu"))
    batch = verifier.inputs
    with ferry_ep.Exchange(SingleRank(), 64, 16, 8, 500, "cpu") as ex:
        got = ex.dispatch(batch.x, batch.topk_idx, batch.weights, layout=layout)
        out = ex.combine(verifier.run_experts(got), got.route, got.weights if layout == "expert" else None)
    check = getattr(verifier, f"dispatch_by_{layout}")
    for correct in (True, False):
        assert check(got) is correct
        assert verifier.combine(out, layout == "expert", [0]) is correct
        got.x[-1, -1] += 1
        out[-1, -1] += 1


@pytest.mark.skipif(not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")), reason="no MPI")
def test_mpi4py_communicator(python):
    script = """
import torch, ferry_ep
from mpi4py import MPI
with ferry_ep.Exchange(MPI.COMM_WORLD, 2, 8, 2, 4, "cpu", timeout=20) as ex:
    got = ex.dispatch(torch.full((3, 8), MPI.COMM_WORLD.rank + 1.0), torch.tensor([[0, 1]] * 3))
    print(f"<{got.x.sum():.0f} {ex.combine(got.x, got.route).sum():.0f}>")
"""
    printed = python("-c", script, launcher=[Path(__file__).parents[1] / "local_mpirun", "-n", "2"])
    assert "<72 48>" in printed.stdout
    assert "<72 96>" in printed.stdout
