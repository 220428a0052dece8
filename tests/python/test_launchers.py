"""`ferry doctor` and `ferry bench` as the tasks of srun or mpirun."""

import json
import os
import shutil
import socket
from pathlib import Path
from unittest import mock

import pytest

from ferry_ep import cli
from ferry_ep.bench.launchers import missing_variables, torchrun_variables

BATCH_SCRIPT = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "gpu[1-4]",
    "SLURM_PROCID": "0",
    "SLURM_NTASKS": "32",
}
STEP = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "17",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "rack[2,5]-gpu[07-09,12],login",
}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}.items()
}
HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (STEP, "17 20 1 4 rack2-gpu07"),
        (STEP | {"PMI_RANK": "17", "PMI_SIZE": "20"}, "17 20 1 4 rack2-gpu07"),
        (STEP | {"SLURM_NODEID": "1", "MASTER_ADDR": "head"}, "17 20 1 8 head"),
        (STEP | OPEN_MPI, "5 8 1 4 gpu1"),
        (STEP | HYDRA, "5 8 1 4 gpu1"),
        (HYDRA | {"MPI_LOCALNRANKS": "8"}, "5 8 1 8 127.0.0.1"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "1 2 1 2 127.0.0.1"),
    ],
)
def test_each_launcher_places_a_task(given, wanted):
    found = torchrun_variables(given)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert " ".join(found[name] for name in names) == wanted


def test_the_port_is_the_steps_own_unless_it_is_set():
    def port(changes):
        return torchrun_variables(STEP | changes)["MASTER_PORT"]

    assert port({}) == port({"SLURM_PROCID": "3"}) != port({"SLURM_STEP_ID": "1"})
    assert port({"MASTER_PORT": "1234"}) == "1234"


@pytest.mark.parametrize("given", [{}, BATCH_SCRIPT, STEP | {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_single_process_joins_nothing(given):
    assert torchrun_variables(given) == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (OPEN_MPI, "MASTER_ADDR is not set.*mpirun -x"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, "LOCAL_WORLD_SIZE is ''"),
        (STEP | {"SLURM_NODEID": "3"}, "has no node 3"),
    ],
)
def test_what_is_missing_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        torchrun_variables(given)


def test_a_script_that_sets_only_the_rank_gets_the_rest_from_its_launcher(capsys):
    given = STEP | {"RANK": "17", "WORLD_SIZE": "20", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
    assert missing_variables(given) == {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    assert missing_variables(given | {"WORLD_SIZE": "160"}) == {}
    assert capsys.readouterr().err == ""
    missing_variables(given | {"RANK": "0"})
    assert "RANK is 0 in the launcher's task 17" in capsys.readouterr().err


@pytest.mark.parametrize("port", ["", "http", "70000"])
def test_a_bad_port_is_named(capsys, port):
    job = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with mock.patch.dict(os.environ, job), pytest.raises(SystemExit):
        cli.main(["doctor"])
    assert f"MASTER_PORT is {port!r}" in capsys.readouterr().err


def test_bench_gives_up_on_a_task_that_never_starts(capsys):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        port = str(unanswered.getsockname()[1])
        job = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with mock.patch.dict(os.environ, job), mock.patch("torch.set_num_threads"):
            assert cli.main(["bench", "--device=cpu", "--timeout=0.5"]) == 1
    assert f"rank 1 did not meet the others at 127.0.0.1:{port}" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("mpirun"), reason="no mpirun")
@pytest.mark.parametrize(
    ("command", "verdict"),
    [("doctor --megabytes=1", "ok"), ("bench --tokens=8 --calls=1 --runs=1 --no-baseline", "verified")],
)
def test_the_tasks_of_mpirun_give_one_report(python, command, verdict):
    mpirun = [str(Path(__file__).parents[1] / "local_mpirun"), "-n", "2"]
    result = json.loads(
        python("-m", "ferry_ep", *command.split(), "--device=cpu", "--json", launcher=mpirun).stdout
    )
    assert (result["ranks"], result[verdict]) == (2, True)
