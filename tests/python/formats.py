"""The low-precision formats and the layouts of their scales, in plain torch on the CPU."""

import torch

FP8 = torch.float8_e4m3fn
E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)
BLOCKS = {"fp8": 128, "fp8_pow2": 128, "mxfp8": 32, "nvfp4": 16, "nvfp4_pow2": 16}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_bytes(matrix):
    dense = torch.empty(matrix.shape, dtype=matrix.dtype).copy_(matrix.detach())
    return dense.view(-1).view(torch.uint8).view(len(matrix), matrix.shape[1] * matrix.element_size())


def one(dtype):
    """A scale of 1; for a 1-byte type, its bits."""
    return {torch.float32: 1, FP8: 0x38, E8M0: 127}[dtype]


def _e4m3(values):
    return values.clamp(-448, 448).to(FP8)


def _e2m1(values):
    distances = (values.abs().clamp(max=6).double()[..., None] - E2M1).abs()
    nearest = distances == distances.amin(-1, keepdim=True)
    # Of two as near, the even code wins.
    codes = (nearest * torch.tensor([2, 1] * 4)).argmax(-1)
    return (codes + 8 * values.signbit()).to(torch.uint8)


def _exponents_above(values):
    """ceil(log2(values)) + 127, as far down as E8M0 and FP32 both go."""
    fraction, exponent = torch.frexp(values)
    return (exponent - (fraction == 0.5).int() + 127).clamp(min=1).where(values > 0, 0)


def quantize(x, name, global_scale=None, scale_layout="row"):
    """The data and each row's scales. Layouts of words fill the last one with the scales of zero blocks."""
    (tokens, hidden), block = x.shape, BLOCKS[name]
    byte_scales = block < 128 or scale_layout == "packed"
    span = 4 * block if byte_scales and scale_layout != "row" else block
    padded = torch.nn.functional.pad(x.float(), (0, -hidden % span))
    blocks = padded.view(tokens, padded.shape[1] // block, block)
    finite = blocks.isfinite().all(2, keepdim=True)
    blocks = blocks.where(finite, 0)
    peak = blocks.abs().amax(2, keepdim=True)

    if block == 16:
        factor = torch.tensor(1.0) if global_scale is None else global_scale.cpu()
        wanted = factor * (peak * torch.tensor(1 / 6))
        if name == "nvfp4":
            scales = _e4m3(wanted)
            multiplier = (factor / scales.float()).where(scales.float() != 0, 0)
            scales = scales.view(torch.uint8).where(finite, 0x7F).view(FP8)
        else:
            exponents = _exponents_above(wanted).clamp(max=253)
            multiplier = (factor * 2.0 ** (127 - exponents).double()).clamp(max=torch.finfo().max).float()
            scales = exponents.where(finite, 0xFF).byte().view(E8M0)
        codes = _e2m1(blocks * multiplier).flatten(1)
        data = (codes[:, 0::2] + 16 * codes[:, 1::2])[:, : (hidden + 1) // 2]
        return data, scales[..., 0]

    if name != "mxfp8":
        peak = peak.clamp(min=1e-4)
    scales = peak * torch.tensor(1 / 448)
    if name == "fp8":
        multiplier = torch.tensor(448.0) / peak
    else:
        exponents = _exponents_above(scales)
        powers = 2.0 ** (exponents.double() - 127)
        scales, multiplier = powers.float(), (1 / powers).float()
    data = _e4m3(blocks * multiplier).view(torch.uint8).where(finite, 0x7F).flatten(1)[:, :hidden].view(FP8)
    if byte_scales:
        return data, exponents.where(finite, 0xFF)[..., 0].to(torch.uint8).view(E8M0)
    return data, scales.view(torch.int32).where(finite, 0x7FFFFFFF)[..., 0].view(torch.float32)


def read_scales(scales, layout, rows_shape, like):
    """Checks the shape, strides and type of `scales`, and returns each row's bytes. `like` is by row."""
    *matrices, rows = rows_shape
    words = like.shape[1] * like.element_size() // 4
    if layout == "row":
        assert (scales.shape, scales.dtype) == ((*rows_shape, like.shape[1]), like.dtype)
        assert scales.is_contiguous()
    elif layout == "tiled":
        assert scales.shape == (*matrices, -(-rows // 128), words, 32, 4, 4)
        assert scales.dtype == (like.dtype if like.element_size() == 1 else torch.uint8)
        assert scales.is_contiguous()
        # To [tile, row / 32 % 4, row % 32, word, byte].
        scales = scales.view(torch.uint8).cpu().transpose(-4, -2).flatten(-2).flatten(-4, -2)[..., :rows, :]
    else:
        assert scales.shape == (*rows_shape, words)
        assert scales.dtype == (torch.float32 if like.dtype == torch.float32 else torch.int32)
        pitch = rows + -rows % 4
        assert rows == 0 or scales.stride() == (*[words * pitch for _ in matrices], 1, pitch)
    return as_bytes(scales.flatten(0, -2))
