"""The Python examples print, under torchrun, what one process computes."""

import importlib
from pathlib import Path

import pytest
import torch

from ranks import TORCHRUN, on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 20


@pytest.fixture
def launch(python, device):
    options = [f"--device={device}", f"--steps={STEPS}"]
    return lambda name: python(*TORCHRUN, EXAMPLES / name, *options).stdout.splitlines()


@pytest.fixture
def losses(launch):
    return [float(line.split()[-1]) for line in launch("train.py")]


@pytest.fixture
def decoded(launch):
    return launch("decode.py")


def program(path):
    file = EXAMPLES.parent / path
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(file.parent)
        return importlib.import_module(file.stem)


@on_ranks(1)
def test_training_follows_the_curve_of_one_process(rank, losses):
    alone = list(program("examples/train.py").train(rank.device, STEPS))
    assert losses[:5] == pytest.approx(alone[:5], rel=1e-4)
    # Rounding may in time tip a token to another expert.
    assert losses == pytest.approx(alone, rel=1e-2)
    assert losses[-1] < 0.8 * losses[0]


@on_ranks(1)
def test_decode_gives_the_tokens_of_one_eager_process(rank, decoded):
    decode = program("examples/decode.py")
    model, tokens = decode.Model(rank.device), torch.tensor(decode.PROMPTS, device=rank.device)
    with torch.no_grad(), model.exchange:
        for _ in range(STEPS):
            tokens = torch.cat([tokens, model(tokens[:, -2:]).argmax(1, keepdim=True)], 1)
    assert len(tokens[:, 2:].unique()) > 2
    assert decoded == [*(" ".join(map(str, sequence)) for sequence in tokens.tolist()), "host waits: 0"]
