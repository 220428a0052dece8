"""torchtitan's own DeepEP and Hybrid-EP modules, unchanged, on the drop-in `deep_ep`."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

from dropin import on_drop_in, world
from dropin_layer import EXPERTS, HIDDEN, LOCAL, MOST, TOPK, Layer

pytestmark = pytest.mark.skipif(
    "torchtitan" not in os.environ.get("FERRY_TEST_REQUIRE", "")
    and not importlib.util.find_spec("torchtitan"),
    reason="no torchtitan",
)
opaque_object = pytest.importorskip("torch._library.opaque_object")
ROUTINGS = pytest.mark.parametrize("all_to_rank_0", [False, True], ids=["spread", "a rank without rows"])


@functools.cache
def module(name):
    """By its path, as the package around it imports much that these two files do not use."""
    root = Path(importlib.util.find_spec("torchtitan").origin).parent
    spec = importlib.util.spec_from_file_location(
        f"torchtitan_{name}", root / f"distributed/deepep/{name}.py"
    )
    titan = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(titan)
    # It registers its ops for CUDA only.
    if name == "deepep":
        titan._lib.impl("dispatch", titan._dispatch_op_impl, "CPU")
        titan._lib.impl("combine", titan._combine_op_impl, "CPU")
    else:
        for op in (
            titan._dispatch_impl,
            titan._combine_impl,
            titan._dispatch_bwd_impl,
            titan._combine_bwd_impl,
        ):
            op.register_kernel("cpu", op._init_fn)
    return titan


def layer_for(rank, all_to_rank_0, tokens=(11, 5)):
    """As from torchtitan's router, a token's ids differ, and none is -1."""
    layer, random = Layer(rank, tokens).trainable(), torch.Generator().manual_seed(rank.index)
    scores = torch.rand(len(layer.x), LOCAL if all_to_rank_0 else EXPERTS, generator=random)
    layer.ids = scores.topk(TOPK).indices.to(rank.device)
    return layer


def experts(layer, rows, counts):
    return layer.by_expert(rows, counts.cumsum(0), 1)


def through_deepep(layer, recompute=False, **options):
    titan, region = module("deepep"), {"remat_region_name": "exchange", "recompute": recompute}
    rows, counts, state = titan.dispatch_tokens(
        layer.x, layer.ids, layer.weights, LOCAL, EXPERTS, num_tokens_per_rank=MOST, **region, **options
    )
    out = titan.combine_tokens(experts(layer, rows, counts), state, **region)
    titan.sync_combine()
    return out


@ROUTINGS
@on_drop_in(2)
def test_deepep_trains_and_decodes(rank, all_to_rank_0):
    titan, sizes = module("deepep"), {"hidden": HIDDEN, "num_max_tokens_per_rank": MOST, "num_topk": TOPK}
    buffer = titan.get_buffer(world(), deterministic=True, **sizes)
    assert titan.get_buffer(world(), **sizes) is buffer
    for recompute in (False, True):
        layer = layer_for(rank, all_to_rank_0)
        layer.check_gradients(through_deepep(layer, recompute))
    with torch.no_grad():
        layer.check(through_deepep(layer, cuda_graph_compatible=True))
    titan._buffer = None
    buffer.destroy()


@pytest.mark.skipif(not hasattr(opaque_object, "CustomClassBase"), reason="its module needs a newer torch")
@ROUTINGS
@pytest.mark.parametrize(
    ("factor", "pad_multiple"),
    [(None, None), (None, 4), (1.5, 4)],
    ids=["blocking", "padded", "non-blocking"],
)
@on_drop_in(2)
def test_hybridep_trains(rank, all_to_rank_0, factor, pad_multiple):
    # Without a host wait it sizes the output by its own batch, so the ranks' batches are equal.
    titan, layer = module("hybridep"), layer_for(rank, all_to_rank_0, (11, 11) if factor else (11, 5))
    titan.get_buffer(world(), HIDDEN, MOST, LOCAL)
    options = {"non_blocking_expert_capacity_factor": factor, "pad_multiple": pad_multiple}
    rows, counts, state = titan.dispatch_tokens(
        layer.x, layer.ids, layer.weights, LOCAL, EXPERTS, world(), **options
    )
    assert (len(rows) == 0) == (all_to_rank_0 and rank.index == 1 and factor is None)
    layer.check_gradients(titan.combine_tokens(experts(layer, rows, counts), state, pad_multiple))
    assert not titan.check_hybridep_over_budget()
    titan._buffer = titan._over_budget = None
