"""`ferry plan`, against what real exchanges hold and move."""

import argparse
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ferry_ep import cli
from ferry_ep._ownership import experts_per_rank
from ferry_ep.bench.inputs import make_routing
from ferry_ep.plan import add_arguments, estimate, resolve
from ranks import on_ranks

# The most bytes that headers, flags, padding and credits may add to the payload.
OVERHEAD_PER_ROW, OVERHEAD_PER_CALL = 80, 2048

# Each has the calls that are low-latency: in one node of three ranks, and in nodes of three and one.
WORKLOADS = [
    ("--tokens 70 --hidden 520 --experts 13 --topk 3", "combine", ""),
    ("--tokens 1 --hidden 16 --experts 2 --topk 1 --layout rank", "combine", "combine"),
    # Both rings wrap around several times, and the rows take several messages.
    ("--tokens 1100 --hidden 2048 --experts 16 --topk 4 --routing skewed --layout rank", "", ""),
    # Several rounds of lists, in a window that is far too small for the batch.
    ("--tokens 2500 --max-tokens 8 --hidden 128 --experts 64 --topk 8 --routing group-limited", "", ""),
    ("--tokens 1100 --hidden 256 --experts 16 --topk 2 --routing skewed --push", "", ""),
    ("--tokens 1100 --hidden 1000 --experts 10 --topk 2 --quantize nvfp4 --seed 5", "", ""),
    ("--decode --tokens 40 --hidden 520 --experts 13 --topk 3 --quantize fp8", "both", "dispatch"),
    ("--decode --tokens 33 --hidden 256 --experts 8 --topk 4 --push --rank-partials", "both", "both"),
    ("--decode --tokens 1100 --hidden 64 --experts 8 --topk 2 --no-gpu-direct --rank-partials", "", ""),
    # The partials take several messages.
    ("--decode --tokens 1024 --hidden 512 --experts 64 --topk 8 --push --rank-partials", "both", "both"),
    # The partials of the rank that is alone in its node do not fit a packet, so all ranks fall back.
    (
        "--decode --tokens 400 --max-tokens 1100 --hidden 2048 --experts 64 --topk 8 --rank-partials",
        "both",
        "dispatch",
    ),
    # A pushed packet fits the slot of the rank that is alone, but not a third of the other ranks' slots.
    ("--decode --tokens 20 --max-tokens 8 --hidden 512 --experts 6 --topk 2 --push", "", ""),
]
# In nodes of three and one, these calls fall back to high-throughput mode.
FALLS_BACK = {WORKLOADS[-2][0]: "combine", WORKLOADS[-1][0]: "dispatch"}


def options_for(words):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return resolve(parser.parse_args(words.split()))


def compare(rank, words, per_node, falls_back=None):
    """Checks the plan against a real dispatch and combine, and returns it.

    `falls_back` names a call that some ranks start in low-latency mode, and so send their rows twice.
    """
    # No provider of the tests writes to GPU memory.
    place = f"--device {rank.device.type} --ranks {rank.size} --ranks-per-node {per_node}"
    asked = options_for(f"{words} {place} {'--no-gpu-direct' if rank.on_gpu else ''}")
    plan = estimate(asked)
    settings = {
        "FERRY_PUSH": "on" if asked.push else "off",
        # The plan is for ranks with a GPU each.
        "FERRY_LOCAL_PASS": "on" if rank.on_gpu and asked.max_tokens > 1024 and not asked.push else "off",
        "FERRY_GPU_DIRECT": "auto" if asked.gpu_direct else "off",
    }
    with mock.patch.dict(os.environ, settings):
        shape = (asked.experts, asked.hidden, asked.topk, asked.max_tokens)
        ex = rank.exchange(*shape, ranks_per_node=per_node, transport="libfabric:tcp")
    with ex:
        assert ex.window_bytes == plan["window_bytes"][rank.index], words
        x = torch.ones(asked.tokens, asked.hidden, dtype=torch.bfloat16, device=rank.device)
        ids = make_routing(asked, rank.index).to(rank.device)
        capacity = rank.size * asked.tokens * asked.topk if asked.decode else None
        dist.barrier()
        totals = [ex.stats()]
        got = ex.dispatch(
            x, ids, ids.float(), layout=asked.layout, quantize=asked.quantize, capacity=capacity
        )
        totals.append(ex.stats())
        ex.combine(x.new_ones(len(got.x), asked.hidden), got.route, rank_partials=asked.rank_partials)
        totals.append(ex.stats())

    dispatched = [each for each in (got.x, got.scales) if each is not None]
    row_bytes = {
        "dispatch": sum(each.shape[1] * each.element_size() for each in dispatched),
        "combine": asked.hidden * x.element_size(),
    }
    for call, before, after in zip(row_bytes, totals, totals[1:], strict=False):
        low_latency, allowed = plan[call]["low_latency"], OVERHEAD_PER_CALL
        if call == falls_back:
            allowed += (rank.size - 1) * asked.tokens * row_bytes[call]
        if rank.on_gpu and call == "dispatch" and low_latency:
            # Each block reads the sources' counts for itself.
            blocks = torch.cuda.get_device_properties(rank.device).multi_processor_count
            allowed += blocks * rank.size * (experts_per_rank(asked.experts, rank.size) + 1) * 4
        for name in ("link_bytes", "net_bytes_sent"):
            payload = plan[call][name][rank.index]
            overhead = after[name] - before[name] - payload
            rows = payload // row_bytes[call]
            assert 0 <= overhead <= rows * OVERHEAD_PER_ROW + allowed, (words, call, name)

        other_writes = after["net_writes"] - before["net_writes"] - plan[call]["messages"][rank.index]
        if call == falls_back or (call == "dispatch" and not low_latency):
            # The abandoned packets, and a high-throughput dispatch's routing, are further messages.
            assert other_writes >= 0, (words, call)
        else:
            assert other_writes == 0, (words, call)
    return plan


def low_latency_calls(plan):
    calls = [call for call in ("dispatch", "combine") if plan[call]["low_latency"]]
    return "both" if len(calls) == 2 else "".join(calls)


@on_ranks(3, across=False)
def test_plan_matches_one_node(rank):
    for words, expected, _ in WORKLOADS:
        assert low_latency_calls(compare(rank, words, 3)) == expected, words


@on_ranks(4, across=False)
def test_plan_matches_across_nodes(rank):
    for words, _, expected in WORKLOADS:
        assert low_latency_calls(compare(rank, words, 3, FALLS_BACK.get(words))) == expected, words
    for per_node, workload in ((1, 3), (1, 5), (2, 2), (2, 6)):
        compare(rank, WORKLOADS[workload][0], per_node)


def planned(capsys, words):
    assert cli.main(["plan", "--json", *words.split()]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_local_pass_adds_to_the_window_and_can_be_left_out():
    usual, without, pushed = (
        estimate(options_for(words))["window_bytes"][0] for words in ("", "--no-local-pass", "--push")
    )
    assert without == pushed < usual <= 256e6


def test_times_follow_the_busiest_link(capsys):
    shape = "--nodes 2 --gpus-per-node 4 --tokens 256 --routing skewed --link-gb-per-s 100"
    own, shared, striped = (planned(capsys, f"{shape} --nics-per-node {nics}") for nics in (4, 1, 8))
    dispatch, combine = own["dispatch"], own["combine"]
    # The hot experts are on rank 0: rows come to it in dispatch, and leave it in combine.
    assert dispatch["busiest_link_bytes"] == dispatch["link_in"][0]
    assert combine["busiest_link_bytes"] == combine["link_out"][0]
    for call in (dispatch, combine):
        assert sum(call["link_in"]) == sum(call["link_out"]) == sum(call["link_bytes"])
        assert sum(call["net_bytes_sent"]) == sum(call["net_bytes_received"])
        assert sum(call["credit_bytes"]) == 16 * sum(call["messages"]) > 0
    sent = dispatch["net_bytes_sent"]
    assert dispatch["model"]["link_us"] == pytest.approx(dispatch["link_in"][0] / 100e9 * 1e6)
    assert dispatch["model"]["nic_us"] == pytest.approx(max(sent) / 50e9 * 1e6)
    assert dispatch["model"]["least_us"] == dispatch["model"]["link_us"] > dispatch["model"]["nic_us"]
    assert shared["dispatch"]["busiest_nic_bytes"] == sum(sent[4:])
    assert shared["dispatch"]["model"]["least_us"] == shared["dispatch"]["model"]["nic_us"]
    assert striped["dispatch"]["busiest_nic_bytes"] == max(sent) / 2


def test_the_largest_cluster_is_planned_and_its_figures_are_labelled(capsys):
    assert cli.main(["plan", "--nodes", "128", "--experts", "1024", "--tokens", "512"]) == 0
    table = capsys.readouterr().out
    assert "1024 ranks in 128 nodes of 8" in table
    assert "payload only" in table
    assert "Times are a model, not a measurement" in table


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nodes 129", "ranks is 1032; use a value from 1 to 1024"),
        ("--gpus-per-node 256", "ranks_per_node is 256; use a value from 1 to 128"),
        ("--tokens 0", "--tokens is 0; use 1 or more"),
        ("--tokens 99999999999999999999", "99999999999999999999"),
        ("--link-gb-per-s nan", "--link-gb-per-s is nan"),
        ("--nic-gbit-per-s 0", "--nic-gbit-per-s is 0"),
        ("--nics-per-node 5000", "--nics-per-node is 5000"),
        ("--topk 9 --experts 8", "--topk is 9"),
    ],
)
def test_plan_rejects_bad_arguments(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["plan", *words.split()])
    assert message in capsys.readouterr().err
