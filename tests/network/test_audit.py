"""Models that can have no robust accuracy are told from those that can."""

import random

import numpy as np
import pytest
import torch
from support import Wrapped, batch, greys, linear, rough, seeded, through_numpy, tiny, with_backward
from torch import nn

from deepfool_cli import attack, evaluate, load_model

pytestmark = pytest.mark.quick


def measure(model, count=12, radius=0.002):
    x = greys(count)
    return evaluate(model, x, model(x).argmax(1), norm="linf", radius=radius)


COINS = {
    "torch": lambda: torch.rand(()) < 0.5,
    "rare": lambda: random.random() < 0.05,
    "NumPy": lambda: np.random.rand() < 0.5,
    "its own generator": lambda own=random.Random(0): own.random() < 0.5,  # noqa: B008
}


@pytest.mark.parametrize("coin", COINS)
def test_a_model_that_answers_at_random_is_always_refused(coin):
    model = Wrapped(tiny(), lambda x: x.flip(3) if COINS[coin]() else x)
    for _ in range(20):
        with pytest.raises(ValueError, match="differently each time"):
            attack(model, batch(1))


def test_random_padding_is_refused_fifty_times_in_fifty(data):
    model = load_model(data / "defences/random_pad.toml")
    for _ in range(50):
        with pytest.raises(ValueError, match="differently each time"):
            evaluate(model, torch.zeros(1, 1, 28, 28), [0], norm="linf", radius=0.07)


def half(hidden, share=1.0):
    first, second = tiny(), seeded(tiny(), 1)
    return lambda x: share * first(hidden(x)) + second(x)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (half(through_numpy), "outside PyTorch"),
        (half(through_numpy, 0.4), "outside PyTorch"),
        (half(lambda x: through_numpy((x * 7).round() / 7)), "outside PyTorch"),
        (half(with_backward(torch.zeros_like)), "custom backward"),
        (Wrapped(tiny(), with_backward(torch.neg)), "custom backward"),
        (Wrapped(tiny(), nn.BatchNorm2d(3, track_running_stats=False)), "no running statistics"),
        (lambda x, model=rough().train(): model(x), "training mode"),  # noqa: B008
    ],
)
def test_there_is_no_figure_and_the_likely_cause_is_named(model, cause):
    with pytest.raises(ValueError, match=cause):
        measure(model)


def test_gradients_that_mislead_only_on_the_data_are_caught_by_the_steps():
    """The made-up image has black in it, and the data has none."""
    noisy = with_backward(lambda w: w * torch.randn(w.shape, generator=generator))
    generator = torch.Generator().manual_seed(0)
    with pytest.raises(ValueError, match="steps along them gained nothing"):
        measure(Wrapped(linear(), lambda x: noisy(x) if x.min() > 0.01 else x), count=30, radius=0.001)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x + 0 * torch.rand(()),
        lambda x: (x.detach().numpy().mean(), x)[1],
        lambda x: (x * 31).round() / 31,
        lambda x: x.bfloat16().float(),
        with_backward(lambda w: 1000 * w),
        nn.InstanceNorm2d(3),
    ],
    ids=["an unused draw", "logs with NumPy", "rounding", "half precision", "a scaled gradient", "instance norm"],
)
def test_a_sound_model_gets_a_figure(before):
    assert measure(Wrapped(rough(), before)).clean_accuracy == 1
