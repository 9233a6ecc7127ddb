"""Real weights, beside Foolbox and the published figures."""

import json

import foolbox
import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT

from deepfool_cli import attack, load_model


@pytest.fixture(scope="module")
def resnet18():
    return load_model("resnet18")


def against(peer, data, photos, model, **options):
    """The result, and each photo's norm over the peer's."""
    norms = json.loads((data / "peer_norms.json").read_text())[peer]
    result = attack(model, [Image.open(path) for path in photos], size="model", **options)
    assert result.success.all()
    return result, result.l2 / torch.tensor([norms[path.name] for path in photos])


def test_paper_is_within_one_percent_of_foolbox(data, photos, resnet18):
    _, ratios = against("foolbox", data, photos, resnet18, method="paper", format="npy")
    assert ((ratios - 1).abs() <= 0.01).float().mean() >= 0.95


def test_fast_is_smaller_than_rescaled_foolbox_at_few_gradients(data, photos, resnet18):
    result, ratios = against("foolbox_rescaled", data, photos, resnet18)
    assert ratios.log().mean().exp() <= 1
    assert result.gradients.float().mean() <= 6


@pytest.mark.parametrize(("form", "peer"), [("png", "ddn100_8bit"), ("npy", "ddn100_float")])
def test_refinement_is_smaller_than_ddn(form, peer, data, photos, resnet18):
    result, ratios = against(peer, data, photos[::6], resnet18, refine=20, format=form)
    assert ratios.log().mean().exp() <= 1
    assert result.gradients.float().mean() <= 27


@pytest.fixture(scope="module")
def mnist(data):
    digits = np.load(data / "mnist/mnist_test.npz")
    lenet = load_model(ROOT / "models/lenet.toml", weights=data / "mnist/lenet.safetensors")
    return lenet, torch.from_numpy(digits["images"])[:, None] / 255, torch.from_numpy(digits["labels"])


@pytest.mark.parametrize(("norm", "peer"), [(2, "L2DeepFoolAttack"), ("inf", "LinfDeepFoolAttack")])
def test_paper_follows_foolbox_on_digits(norm, peer, mnist):
    lenet, x = mnist[0], mnist[1][:60]
    wrapped = foolbox.PyTorchModel(lenet.module.eval(), (0, 1), device="cpu")
    theirs = getattr(foolbox.attacks, peer)().run(wrapped, x, lenet.module(x).argmax(1))
    ours = attack(lenet, x, method="paper", norm=norm, format="npy")
    ratios = (ours.images - x).flatten(1).norm(float(norm), dim=1) / (theirs - x).flatten(1).norm(float(norm), dim=1)
    assert ((ratios - 1).abs() <= 0.01).float().mean() >= 0.95


def test_the_mean_norm_on_2000_digits_is_the_known_one(mnist):
    lenet, x, _ = mnist
    assert attack(lenet, x[:2000], method="paper", format="npy").l2.mean() == pytest.approx(1.457, rel=0.02)


def test_fours_become_threes(mnist):
    lenet, x, labels = mnist
    images = attack(lenet, x[labels == 4], target="3").images
    assert (lenet.module(images).argmax(1) == 3).float().mean() >= 0.99
