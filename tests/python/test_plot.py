"""`ferry bench --plot`, and what the benchmark shares with `ferry plan`."""

import dataclasses
import sys
from unittest import mock

import pytest
import torch

from ferry_ep import cli
from ferry_ep.bench import decode, inputs, measure, plot, report
from ferry_ep.bench.options import Options
from ferry_ep.bench.session import Session
from ranks import on_ranks

OPTIONS = Options(
    "cpu", 2, 20, 64, 8, 2, "skewed", 0, calls=1, runs=1, timeout=20.0, baseline=True, plot="unused.png"
)


def session_of(rank, **changes):
    options = dataclasses.replace(OPTIONS, device=rank.device.type, ranks=rank.size, **changes)
    return Session(options, rank.device, rank.index, rank.size if rank.on_gpu else 0)


@pytest.mark.parametrize("mode", ["throughput", "decode"])
@on_ranks(2, across=False)
def test_the_plot_shows_what_was_measured(rank, mode):
    session = session_of(rank, decode=mode == "decode")
    with torch.no_grad():
        result = (decode.Decode if mode == "decode" else measure.Benchmark)(session).run()
    assert result["verified"]
    ids = inputs.make_routing(session.options, rank.index)
    assert result["plot"]["rows"][rank.index] == [int((ids // 4 == to).any(1).sum()) for to in range(2)]
    if rank.index > 0:
        return

    times, traffic, _ = plot.draw(result).axes
    names = ["round trip"] if mode == "decode" else ["dispatch", "combine"]
    lines = {line.get_label(): line for line in times.lines}
    assert len(lines) == 2 * len(names)
    for name in names:
        for key, who in (("us", "Ferry"), ("baseline_us", "torch over gloo")):
            measured = [point[key] for point in result["plot"]["times"] if point["name"] == name]
            assert list(lines[f"{name}: {who}"].get_xdata()) == [1, 4, 16, 20]
            assert list(lines[f"{name}: {who}"].get_ydata()) == measured
            assert min(measured) > 0
    assert traffic.images[0].get_array().tolist() == result["plot"]["rows"]


def test_bench_writes_the_picture(pools, tmp_path):
    pools.give_back(pools.take(2, "cpu", fresh=False), 2, "cpu", reuse=True)
    small = ["--device=cpu", "--tokens=4", "--hidden=64", "--calls=1", "--runs=1", "--no-baseline"]
    assert cli.main(["bench", *small, "--plot", str(tmp_path / "bench.png")]) == 0
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("a.txt", "end it with one of"),
        ("none/a.png", "cannot be written"),
        ("folder.png", "cannot be written"),
    ],
)
def test_an_unusable_file_is_refused_before_any_work(capsys, tmp_path, file, message):
    (tmp_path / "folder.png").mkdir()
    with mock.patch("ferry_ep.bench.processes.start") as start, pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--device=cpu", "--plot", str(tmp_path / file)])
    assert message in capsys.readouterr().err
    assert not start.called


def test_checking_a_file_leaves_it_as_it_was(tmp_path):
    (tmp_path / "old.svg").write_text("old")
    for name in ("old.svg", "new.PNG"):
        plot.check(str(tmp_path / name))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.svg", "old")]


def test_a_missing_matplotlib_is_named_with_its_extra(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", "--device=cpu", "--plot", str(tmp_path / "a.png")])
    assert "pip install 'ferry-ep[plot]'" in capsys.readouterr().err


@on_ranks(2, across=False)
def test_a_transport_without_plain_writes_reports_no_rate(rank):
    session = session_of(rank, plot=None, baseline=False, ranks_per_node=1, transport="libfabric:tcp")
    with torch.no_grad(), mock.patch("ferry_ep._native.Exchange.plain_write_rate", return_value=0.0):
        result = measure.Benchmark(session).run()
    assert result["network"]["plain_gb_per_s"] is None
    assert "no plain writes" in report.table(result)


@pytest.mark.parametrize("routing", ["uniform", "group-limited", "skewed"])
@pytest.mark.parametrize(("experts", "topk"), [(1, 1), (5, 5), (13, 9), (64, 64)])
def test_a_token_never_repeats_an_expert(routing, experts, topk):
    options = dataclasses.replace(OPTIONS, routing=routing, experts=experts, topk=topk, tokens=200)
    ids = inputs.make_routing(options, 0)
    assert ids.unique().tolist() == list(range(experts))
    assert (ids.sort(1).values.diff() > 0).all()


@pytest.mark.parametrize("routing", ["uniform", "group-limited", "skewed"])
def test_first_experts_follow_their_distribution(routing):
    options = dataclasses.replace(OPTIONS, routing=routing, experts=16, tokens=100_000)
    weights = 1 / torch.arange(1.0, 17) if routing == "skewed" else torch.ones(16)
    shares = inputs.make_routing(options, 0)[:, 0].bincount() / options.tokens
    assert torch.allclose(shares, weights / weights.sum(), rtol=0.1)
    assert not torch.equal(inputs.make_routing(options, 0), inputs.make_routing(options, 1))
