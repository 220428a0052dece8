"""The environment variables: their page, bad values and unknown names."""

import datetime
import os
import re
from pathlib import Path

import pytest
import torch

import ferry_ep
from ferry_ep import _checks, _native

ROOT = Path(__file__).parents[2]


class Alone:
    Get_rank, Get_size, allgather = (lambda _: 0), (lambda _: 1), (lambda _, mine: [mine])


def make_exchange():
    ferry_ep.Exchange(Alone(), 2, 8, 1, 1, "cpu").close()


def page():
    """Each setting's cells: values, default, meaning."""
    rows = re.findall(r"^\| `(FERRY_\w+)` \| (.*) \|$", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    return [(name, cells.split(" | ")) for name, cells in rows]


def test_the_page_lists_exactly_the_known_names():
    assert [name for name, _ in page()] == [setting["name"] for setting in _native.settings()]


def test_the_page_has_the_right_words_and_defaults(monkeypatch):
    def state(name):
        return next(setting for setting in _native.settings() if setting["name"] == name)

    with_words = [(name, cells) for name, cells in page() if re.fullmatch(r"(`\w+`(, )?)+", cells[0])]
    assert len(with_words) >= 6
    for name, (values, default, _) in with_words:
        monkeypatch.setenv(name, "")
        assert (f"`{state(name)['value']}`", state(name)["is_set"]) == (default, False)
        monkeypatch.setenv(name, "wrong")
        allowed = state(name)["problem"].partition("use one of ")[2].split(", ")
        assert sorted(allowed) == sorted(re.findall(r"\w+", values))


def test_the_library_reads_its_variables_in_one_place():
    sources = [path for folder in ("src", "include", "python") for path in (ROOT / folder).rglob("*")]
    reading = re.compile(r"""(getenv|environ)(\.get)?[(\[]\s*["']FERRY_""")
    code = [path for path in sources if path.suffix in (".cpp", ".hpp", ".cu", ".cuh", ".py")]
    assert len(code) > 100
    assert not [path for path in code if reading.search(path.read_text())]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FERRY_LOG", "loud"),
        ("FERRY_CUDA_WINDOW", "1"),
        ("FERRY_TRAFFIC_CLASS", "256"),
        ("FERRY_SERVICE_LEVEL", "-1"),
        ("FERRY_TRANSPORT", "pigeon"),
        *(("FERRY_RANKS_PER_NODE", value) for value in ("0", "-2", "two", "2x", "4294967298")),
    ],
)
def test_a_bad_value_is_an_error(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises((ferry_ep.Error, ValueError), match=f'{name} is "{value}"; '):
        make_exchange()


@pytest.mark.parametrize(
    ("value", "warns"),
    [
        (" INFO ", True),
        ("True", True),
        ("1", True),
        ("Off", False),
        ("0", False),
        ("FALSE", False),
        ("WARNING", True),
        ("yes", True),
        ("No", False),
        ("error", False),
    ],
)
def test_words_ignore_case_and_spaces_and_take_truth_values(monkeypatch, capfd, value, warns):
    monkeypatch.setenv("FERRY_LOG", value)
    # Each unknown name is reported once a process.
    monkeypatch.setenv(f"FERRY_UNKNOWN_{value.strip()}", "1")
    for name, typed in {"PUSH": "1", "JIT": "false", "TIMEOUT": " 20 S", "TRANSPORT": "TCP "}.items():
        monkeypatch.setenv(f"FERRY_{name}", typed)
    make_exchange()
    assert ("FERRY_UNKNOWN" in capfd.readouterr().err) == warns


def test_a_link_delay_on_cpu_gives_a_warning(monkeypatch, capfd):
    for value, warns in (("0", False), ("2", True)):
        monkeypatch.setenv("FERRY_LINK_DELAY", value)
        make_exchange()
        assert ("FERRY_LINK_DELAY has no effect on CPU" in capfd.readouterr().err) == warns


@pytest.mark.parametrize("typed", ["106", "0x6A"])
def test_the_traffic_marks_default_to_those_of_nccl(monkeypatch, typed):
    for name, value in {"NCCL_IB_TC": typed, "NCCL_IB_SL": "none", "FERRY_SERVICE_LEVEL": ""}.items():
        monkeypatch.setenv(name, value)
    values = {setting["name"]: setting["value"] for setting in _native.settings()}
    assert (values["FERRY_TRAFFIC_CLASS"], values["FERRY_SERVICE_LEVEL"]) == ("106", "")


def test_a_device_may_be_a_number_and_a_timeout_a_timedelta():
    assert _checks.device(1) == torch.device("cuda:1")
    assert _checks.seconds("timeout", datetime.timedelta(minutes=2)) == 120
    with pytest.raises(ValueError, match="timeout is -60"):
        ferry_ep.Exchange(Alone(), 2, 8, 1, 1, "cpu", timeout=datetime.timedelta(minutes=-1))


def test_an_unknown_name_is_reported_once_with_the_nearest(monkeypatch, capfd):
    nearest = {
        "FERRY_TRANPSORT": "FERRY_TRANSPORT",
        "FERRY_LOG_LEVEL": "FERRY_LOG",
        "FERRY_gpudirect": "FERRY_GPU_DIRECT",
        "FERRY_CUDA_WINDOWS": "FERRY_CUDA_WINDOW",
        "FERRY_NIXL": "FERRY_TRANSPORT",
    }
    for name in [name for name in os.environ if name.startswith("FERRY_")]:
        monkeypatch.delenv(name)
    for name in (
        *nearest,
        "FERRY_TEST_ANYTHING",
        "FERRY_CUDA",
        "FERRY_WERROR",
        "FERRY_GIN_ROOT",
        "FERRYBOAT",
    ):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("FERRY_LOG", "off")
    make_exchange()
    assert capfd.readouterr().err == ""

    monkeypatch.setenv("FERRY_LOG", "debug")
    make_exchange()
    make_exchange()
    warnings = re.findall(
        r"ferry: warning: (\w+) is not a setting.* the nearest is (\w+)", capfd.readouterr().err
    )
    assert sorted(warnings) == sorted(nearest.items())
