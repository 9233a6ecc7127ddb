"""Models whose gradient at the clean image is a poor guide."""

import json

import numpy as np
import pytest
import torch
from support import ROOT, Wrapped, affine, batch, tiny
from torch import nn

from deepfool_cli import attack, load_model

pytestmark = pytest.mark.quick


def scaled_gradient(factor):
    return lambda x: x.detach() + factor * (x - x.detach())


def smooth_rounding(rounded):
    return lambda x: (rounded(255 * x) + (255 * x - rounded(255 * x)) ** 3) / 255


MASKS = {
    "second softmax": {"after": lambda z: z.softmax(1).softmax(1)},
    "log of softmax": {"after": lambda z: (z.softmax(1) + 1e-8).log()},
    "small gradient": {"before": scaled_gradient(0.001)},
    "large gradient": {"before": scaled_gradient(1000)},
    "smooth rounding": {"before": smooth_rounding(torch.round)},
    "hidden smooth rounding": {"before": smooth_rounding(lambda x: x.detach().round())},
    "rounding": {"before": lambda x: (255 * x).round() / 255},
}


def sizes(result, norm):
    return result.l2 if norm == "2" else result.linf


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("norm", "form"), [("2", "npy"), ("2", "png"), ("inf", "npy")])
def test_masking_the_gradient_hardly_moves_lenets_distance(mask, norm, form, data):
    lenet = load_model(ROOT / "models/lenet.toml", weights=data / "mnist/lenet.safetensors").module.module
    x = torch.from_numpy(np.load(data / "mnist/mnist_test.npz")["images"][:30])[:, None]
    plain, masked = (attack(model, x, norm=norm, format=form) for model in (lenet, Wrapped(lenet, **MASKS[mask])))
    assert masked.success.all()
    assert sizes(masked, norm).median() == pytest.approx(sizes(plain, norm).median(), rel=0.25)


@pytest.mark.parametrize("mask", [name for name in MASKS if name != "rounding"])
def test_a_masked_affine_model_gives_the_closed_form(mask):
    weight = 2 * torch.randn(2, 768, generator=torch.Generator().manual_seed(0))
    model, x = affine(weight, -weight.sum(1) / 2), (96 + batch(12) // 4) / 255
    exact = model(x).diff().abs()[:, 0] / weight.diff(dim=0).norm()
    result = attack(Wrapped(model, **MASKS[mask]), x, format="npy")
    assert result.success.all() and (result.l2 / exact).median() < 1.15


@pytest.mark.parametrize("norm", ["2", "inf"])
@pytest.mark.parametrize("relu", [torch.relu, torch.Tensor.relu_, nn.ReLU(inplace=True), nn.functional.relu6])
def test_a_unit_that_is_off_at_the_start_is_seen(relu, norm):
    """Class 1 wins once the mean passes 0.6. Until 0.55 the true gradient is zero."""

    def logits(x):
        assert len(x)  # keeps the model from being traced
        return torch.cat([0 * x[:, :1, 0, 0] + 0.05, relu(x.flatten(1).mean(1, keepdim=True) - 0.55)], 1)

    result = attack(Wrapped(nn.Identity(), after=logits), torch.full((1, 3, 4, 4), 0.5), norm=norm, format="npy")
    assert sizes(result, norm).item() == pytest.approx(0.1 * 48**0.5 if norm == "2" else 0.1, rel=0.03)


def test_smoothing_leaves_the_logits_and_the_papers_gradient_as_they_are():
    from deepfool_cli.api.arguments import as_pictures, plain_classifier
    from deepfool_cli.network.passes import Network
    from deepfool_cli.network.probe import Probe

    model, x = tiny(), batch(3).float().requires_grad_()
    classifier = plain_classifier(model, as_pictures(batch(3), None, True), None, None)
    probe = Probe.at(Network(classifier, torch.device("cpu"), exact_gradients=True), x)
    assert torch.allclose(probe.logits, model(x / 255), atol=1e-5)
    (true,) = torch.autograd.grad(model(x / 255)[:, 0].sum(), x)
    first_class = torch.eye(5)[[0, 0, 0]]
    torch.testing.assert_close(probe.gradient(first_class), true)
    smoothed = probe.gradient(first_class, widths=torch.tensor([[1e-9], [1e-9], [1.0]]).expand(3, 2))
    torch.testing.assert_close(smoothed[:2], true[:2])
    assert (smoothed[2] - true[2]).norm() > 0.1 * true[2].norm()


def hardened(data, norm, **options):
    """For each network, the result and the best distances that the peers found."""
    for name, known in json.loads((data / "hardened/peers.json").read_text()).items():
        images = torch.from_numpy(np.load(data / f"hardened/{name.partition('_')[0]}.npz")["images"])
        x = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
        model = load_model(data / f"hardened/{name}.toml")
        result = attack(model, x, norm=norm, **options)
        after = model.module(result.images / (1 if result.images.is_floating_point() else 255)).argmax(1)
        assert result.success.all() and (after != model.module(x / 255).argmax(1)).all()
        yield result, torch.tensor([distance or torch.nan for distance in known[norm]["best"]])


@pytest.mark.parametrize("norm", ["2", "inf"])
@pytest.mark.parametrize(("refine", "over_all", "worst", "gradients"), [(0, 1.10, 1.35, 30), (100, 1.02, 1.15, 130)])
def test_hardened_networks_are_near_the_best_known(norm, refine, over_all, worst, gradients, data):
    found = list(hardened(data, norm, format="npy", refine=refine))
    logs = torch.stack([(sizes(result, norm) / best).log().nanmean() for result, best in found])
    assert logs.mean().exp() <= over_all and logs.max().exp() <= worst
    assert np.mean([result.gradients.float().mean() for result, _ in found]) <= gradients


@pytest.mark.parametrize("norm", ["2", "inf"])
def test_hardened_networks_lose_little_to_the_grid(norm, data):
    for (saved, _), (floats, _) in zip(hardened(data, norm), hardened(data, norm, format="npy"), strict=True):
        if norm == "2":
            assert (saved.l2 / floats.l2).log().mean().exp() <= 1.1
        else:
            assert (saved.linf - floats.linf).median() <= 1 / 255
