"""The Python blocks of the README and the docs run on CPU ranks, and the pages' links lead somewhere."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ferry_ep.nn
from joiners import Group, execute, serve
from pretrained import as_under_torchrun, assert_same_weights, build, load, sequences
from ranks import TORCHRUN, on_ranks
from test_transformers import has_back_ends
from training import ONLY_ON_CPU

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS_TRANSFORMERS = pytest.mark.skipif(not has_back_ends(), reason="no transformers 5.27")


def blocks(page, language="python"):
    return [code for kind, code in FENCE.findall((ROOT / page).read_text()) if kind == language]


def run(page, text, names):
    """Runs the one block that contains `text`. `names` holds what the page leaves to the reader."""
    (code,) = [code for code in blocks(page) if text in code]
    names |= {"torch": torch, "ferry_ep": ferry_ep, "group": dist.group.WORLD}
    exec(compile(code, page, "exec"), names)
    return names


def test_no_block_is_forgotten():
    """Below, all of these run but two of models.md, which need a CUDA graph and 16 GPUs."""
    counts = {page.name: len(blocks(page)) for page in PAGES if blocks(page)}
    assert counts == {
        "README.md": 1,
        "concepts.md": 4,
        "python.md": 1,
        "faults.md": 4,
        "balancing.md": 1,
        "models.md": 10,
    }


@pytest.fixture
def paste(python, tmp_path):
    def launch(page):
        (tmp_path / "pasted.py").write_text("\n".join(blocks(page)))
        return python(*TORCHRUN, tmp_path / "pasted.py").stdout

    return launch


def test_the_readme_runs_as_pasted(paste):
    assert sorted(re.findall(r"rank (\d): ok", paste("README.md"))) == ["0", "1"]


def test_the_recipes_run_as_pasted(paste):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", paste("docs/concepts.md"))]
    assert losses[-1] < 0.5 * losses[0]


@ONLY_ON_CPU
@on_ranks(2, across=False)
def test_the_drawing_shows_what_dispatch_returns(rank):
    def ids(rows):
        return [",".join(map(str, row)) for row in rows.tolist()]

    def letters(rows):
        return ["0abcd"[int(row[0])] for row in rows]

    _, *lines = blocks("docs/concepts.md", "text")[0].splitlines()
    lines = [line for line in lines if line and not line.startswith("got =")]
    columns = slice(34, 60) if rank.index == 0 else slice(60, None)
    (_, tokens), (_, routing), *drawn = [(line[:34].strip(), line[columns].split()) for line in lines]
    x = torch.tensor([["0abcd".index(token)] for token in tokens], dtype=torch.float32)
    topk_idx = torch.tensor([list(map(int, entries.split(","))) for entries in routing])

    assert drawn
    with rank.exchange(num_experts=4, hidden=1) as ex:
        for label, cells in drawn:
            if label.startswith("layout="):
                options = eval(f"dict({label})")
                got = ex.dispatch(x, topk_idx, **options)
                continue
            value, counts = eval(label, {"got": got}), got.counts.tolist()
            if label == "got.counts":
                actual = list(map(str, counts))
            elif label == "got.topk_idx":
                actual = ids(value)
            elif options["layout"] == "masked":
                used = counts[int(label[-2])]
                actual = letters(value[:used]) + ["."] * (len(value) - used)
            else:
                actual = letters(value)
                if options["layout"] == "expert":
                    actual.insert(counts[0] + -counts[0] % options.get("align", 1), "|")
            assert cells == actual, (options, label)


@ONLY_ON_CPU
@on_ranks(2, across=False)
def test_recovery(rank):
    def experts(got):
        return (got.x.float() * got.scales).bfloat16()

    x = torch.full((3, 128), rank.index + 1, dtype=torch.bfloat16)
    names = {"x": x, "topk_idx": torch.tensor([[0, 3]] * 3), "topk_weights": torch.full((3, 2), 0.25)}
    names |= {"ex": rank.exchange(hidden=128, auto_exclude=True), "experts": experts}
    run("docs/python.md", "Recovery(ex)", names)
    names["recovery"].close()
    assert torch.equal(names["out"], x / 2)


@ONLY_ON_CPU
@on_ranks(2, across=False)
def test_the_loop_carries_on_without_a_silent_rank(rank):
    def moe_step(ex, x):
        got = ex.dispatch(x, torch.tensor([[0, 3]]))
        return ex.combine(got.x, got.route)

    inputs, outputs = torch.ones(3, 1, 512), {}
    with rank.exchange(timeout=3) as ex:
        names = {"ex": ex, "moe_step": moe_step, "inputs": inputs, "outputs": outputs}
        run("docs/faults.md", "ex.exclude", names | {"steps": 1 if rank.index else 3})
        dist.barrier()
    assert [out[0, 0].item() for out in outputs.values()] == ([2] if rank.index else [2, 1, 1])


def test_a_new_process_joins(tmp_path):
    _, invite, join, include = blocks("docs/faults.md")
    with Group(tmp_path, 1, max_ranks=2) as group:
        ticket = group.members[0].run(execute, invite, rank=1)
        group.start(execute, include, rank=1)
        group.members[1] = group.new_process().start(execute, join, ticket=ticket)
        group.results()
        group.run(serve, 0)


@ONLY_ON_CPU
@on_ranks(2, across=False)
def test_balancing(rank):
    x, weight = torch.ones(6, 128), torch.eye(128).repeat(4, 1, 1) * (rank.index + 1)
    names = {"x": x, "topk_idx": torch.tensor([[0, 1]] * 6), "topk_weights": torch.ones(6, 2)}
    run("docs/balancing.md", "ex.replicate", names := names | {"weight": weight, "device": rank.device})
    names["ex"].close()
    assert len(names["got"].x) == 12
    assert torch.equal(names["out"], 2 * x)


@contextlib.contextmanager
def working_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


def assert_equal_on_all_ranks(tensor):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, tensor.detach())
    assert all(torch.equal(copy, tensor) for copy in copies)


@ONLY_ON_CPU
@on_ranks(2, across=False)
def test_your_own_model(rank, tmp_path):
    page, x = "docs/models.md", torch.randn(5, 128, generator=torch.Generator().manual_seed(rank.index))
    names = {"device": rank.device, "micro_batches": [x, -x], "loss_of": lambda out: out.square().mean()}
    model = run(page, "ferry_ep.nn.MoE(", names)["model"]
    with names["ex"], working_in(tmp_path):
        assert_equal_on_all_ranks(model.router.weight)
        run(page, "dcp.save(", names)
        assert (tmp_path / "checkpoint/.metadata").exists()
        run(
            page,
            "return_routing",
            names | {"layer": model, "x": x, "loss": 0, "bias": (bias := torch.zeros(8))},
        )
        assert bias.any()
        assert_equal_on_all_ranks(bias)


@NEEDS_TRANSFORMERS
@ONLY_ON_CPU
@on_ranks(2, across=False)
def test_a_hugging_face_model(rank, tmp_path):
    import transformers

    page, start, ids = "docs/models.md", build("mixtral"), sequences(2, seed=rank.index)
    if rank.index == 0:
        start.save_pretrained(tmp_path / "start")
    dist.barrier()
    names = {"transformers": transformers, "name": "start", "ranks": rank.size, "device": rank.device}
    names |= {"micro_batches": [ids], "ids": ids}

    def assert_that_the_export_was_trained():
        dist.barrier()
        with pytest.raises(AssertionError, match="not close"):
            assert_same_weights(load("export", dtype=torch.float32), start)
        dist.barrier()
        if rank.index == 0:
            shutil.rmtree("export")
        dist.barrier()

    with as_under_torchrun(rank), working_in(tmp_path):
        for text in ("DistributedConfig(", "len(micro_batches)", "distributed_checkpoint=True"):
            run(page, text, names)
        assert_that_the_export_was_trained()
        run(page, "shard_experts(", names)
        assert_that_the_export_was_trained()


@ONLY_ON_CPU
@on_ranks(2, across=False)
def test_activation_checkpointing(rank):
    with rank.exchange(hidden=16) as ex:
        names = {"block": ferry_ep.nn.MoE(ex, 8), "x": torch.ones(3, 16, requires_grad=True)}
        run("docs/models.md", "keep_exchange_results", names)["out"].sum().backward()
        assert ex.stats()["dispatches"] == 2  # One in each pass, and none to recompute.


def test_links_lead_to_files_and_headings():
    def prose(page):
        return FENCE.sub("", page.read_text())

    def anchors(page):
        headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page))
    ]
    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page.name, path)
        assert not anchor or anchor in anchors(target), (page.name, path, anchor)
