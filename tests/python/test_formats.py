"""Quantising dispatch and the layouts of scales, bit for bit against torch's own casts."""

import itertools

import torch
from torch.overrides import TorchFunctionMode

import formats
from formats import FP8
from ranks import on_ranks
from reference import Job, assert_bits

SCALE_LAYOUTS = {
    "fp8": ["row", "column"],
    "fp8_pow2": ["row", "column", "packed"],
    "mxfp8": ["row", "column", "packed", "tiled"],
    "nvfp4": ["row", "column", "tiled"],
    "nvfp4_pow2": ["row", "tiled"],
}
FORMATS = [{"quantize": name, "scale_layout": each} for name in SCALE_LAYOUTS for each in SCALE_LAYOUTS[name]]
PLACEMENTS = [
    {"align": 4},
    {"layout": "masked", "capacity": 21, "align": 8},
    {"layout": "rank", "capacity": 150},
]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class Junk(TorchFunctionMode):
    """Fills new tensors, so that a byte that nobody writes shows."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function in (torch.empty, torch.Tensor.new_empty):
            result.untyped_storage().fill_(0xA5)
        return result


def check(rank, ex, job):
    arguments = job.arguments(rank)
    with Junk():
        got = ex.dispatch(*arguments, **job.options)
    job.check_dispatch(rank, got)
    return got


@on_ranks(3)
def test_each_format_in_each_layout(rank):
    with rank.exchange(6, 672, 3, 32) as ex:
        for seed, (form, placement) in enumerate(itertools.product(FORMATS, PLACEMENTS)):
            # In one round, and in several.
            tokens = [7, 0, 20] if seed % 4 else [170, 3, 40]
            job = Job(tokens, 6, 672, 3, DTYPES[seed // 2 % 3], seed, **form, **placement)
            with torch.set_grad_enabled(seed % 5 == 0):
                check(rank, ex, job)


@on_ranks(2, across=False)
def test_hidden_sizes_that_fill_no_block(rank):
    for hidden in (1, 15, 129, 1000, 2880):
        with rank.exchange(hidden=hidden) as ex:
            for seed, form in enumerate(FORMATS):
                options = form | PLACEMENTS[seed % 2]
                check(rank, ex, Job([5, 9], hidden=hidden, dtype=DTYPES[seed % 3], seed=seed, **options))


def awkward_rows(dtype, hidden):
    """Every finite BF16 or FP16 value near its like and far from it, ties, and blocks that are not finite."""
    random = torch.Generator().manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16 if dtype.itemsize == 4 else dtype)
    values = patterns.to(dtype).nan_to_num(0, 0, 0)
    shuffled = values[torch.randperm(len(values), generator=random)]
    # With a peak of 448 or 6 in each block, the scale is 1 and these are the cases of rounding.
    steps = torch.arange(hidden) % 128
    e4m3 = (torch.arange(hidden) / 2 - 128).where(steps % 32 != 0, 448)
    e2m1 = ((steps % 49 - 24) / 4).where(steps % 16 != 0, 6)
    special = torch.randn(6, hidden, generator=random)
    special[0], special[1], special[2, 128:256] = 0.0, -0.0, 0.0
    special[3, 5], special[4, 200], special[5, -1] = torch.inf, -torch.inf, torch.nan
    rows = torch.cat([torch.stack([e4m3, e2m1]), special]).to(dtype)
    return torch.cat([rows, values.view(-1, hidden), shuffled.view(-1, hidden)])


@on_ranks(1)
def test_zero_infinite_tiny_and_huge_blocks(rank):
    forms = [{"quantize": name} for name in SCALE_LAYOUTS]
    forms += [{"quantize": "fp8_pow2", "scale_layout": "packed"}]
    forms += [{"quantize": "nvfp4", "global_scale": torch.tensor(37.3, device=rank.device)}]
    with rank.exchange(1, 512, 1, 512) as ex:
        for dtype, form in itertools.product(DTYPES, forms):
            x = awkward_rows(dtype, 512)
            job = Job([len(x)], 1, 512, 1, dtype, **form)
            job.batches[0].x, job.batches[0].ids = x, torch.zeros(len(x), 1, dtype=torch.int64)
            job.place()
            check(rank, ex, job)


def test_the_reference_on_known_values():
    x = torch.zeros(3, 32)
    x[0, :8], x[1, 0], x[2, 3] = torch.tensor([12, -0.5, 1.5, 2.5, 3.5, 5, 7, -10]), 449, torch.nan
    data, scales = formats.quantize(x, "nvfp4")
    assert data[0, :4].tolist() == [0x87, 0x22, 0x44, 0xE6]
    assert scales.view(torch.uint8)[[0, 2]].tolist() == [[0x40, 0], [0x7F, 0]]
    data, scales = formats.quantize(x, "mxfp8")
    assert (data[0, 0].item(), data[1, 0].item(), data[2].float().isnan().all()) == (384, 224, True)
    assert scales.view(torch.uint8).flatten().tolist() == [122, 128, 255]


@on_ranks(2)
def test_quantising_along_a_route_and_from_strided_rows(rank):
    with rank.exchange() as ex:
        for placement in PLACEMENTS:
            plain = Job([6, 30], **placement)
            route = check(rank, ex, plain).route
            x, _, weights = plain.arguments(rank)
            x = x.new_empty(len(x), 515)[:, 3:].copy_(x)
            for form in FORMATS[1::3]:
                got = ex.dispatch(x, None, weights, route=route, **form)
                Job([6, 30], **placement, **form).check_dispatch(rank, got)
            plain.check_combine(rank, ex, route)


@on_ranks(2)
def test_given_scales_take_other_layouts(rank):
    with rank.exchange() as ex:
        for layout, placement, as_bytes in itertools.product(("column", "tiled"), PLACEMENTS, (False, True)):
            job = Job([90, 7], dtype=FP8, scale_layout=layout, **placement)
            for batch in job.batches if as_bytes else []:
                batch.scales = batch.scales.view(torch.uint8)
            check(rank, ex, job)


@on_ranks(2)
def test_padding_scales_are_powers_of_two(rank):
    job = Job([3, 3], hidden=640, align=128, quantize="fp8_pow2")
    with rank.exchange(hidden=640) as ex:
        got = check(rank, ex, job)
    assert got.scales.shape == (128 * int((got.counts > 0).sum()), 5)
    assert_bits(got.scales.frexp().mantissa, torch.full(got.scales.shape, 0.5))
