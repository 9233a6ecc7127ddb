"""The search behind `evaluate`, against closed forms, Foolbox's PGD, our own attack and published answers."""

import json
from itertools import repeat

import numpy as np
import pytest
import torch
from support import Wrapped, batch, digits, exact_distances, greys, linear, pgd_breaks, picture, rough
from torch import nn
from torchvision.transforms import functional as transforms

from deepfool_cli import attack, evaluate, evaluation, load_model
from deepfool_cli.data.decode import Picture
from deepfool_cli.engine.spaces.source import Source
from deepfool_cli.report import evidence
from deepfool_cli.run.workers import Workers
from deepfool_cli.settings import Radius

NORMS = {"l2": (2, 2), "linf": (torch.inf, 1)}  # each with its order and its dual's


def answers(model, x):
    return model(x).argmax(1)


def run_of(classifier, x, labels, radii, refine=0, batch_size=None):
    """The rows, as the API gets them."""
    (settings,) = evaluation.plan(radii, refine).values()
    pictures = (Picture(pixels) for pixels in (255 * x).round().byte().permute(0, 2, 3, 1).contiguous().numpy())
    sources = map(Source.of_input, pictures, repeat(classifier.preprocessing), repeat(settings), labels.tolist())
    return evaluation.of_sources(Workers(classifier, settings, torch.device("cpu"), batch_size, len(x)), sources)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 10, 300])
def test_an_affine_model_gives_the_closed_form(norm, classes):
    model, x = linear(classes), greys(40)
    exact = exact_distances(model, x, NORMS[norm][1])
    radius = float(exact.quantile(0.5))
    result = evaluate(model, x, answers(model, x), norm=norm, radius=radius)
    assert result.robust.tolist() == (exact > radius).tolist()
    assert (result.images - x).flatten(1).double().norm(NORMS[norm][0], dim=1).max() <= radius
    assert (answers(model, result.images) == answers(model, x)).tolist() == result.robust.tolist()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [100, 1000])
def test_a_steep_class_is_found_whatever_its_rank(norm, classes):
    model, x = linear(classes), 0.5 + (greys(12) - 0.5) / 100
    layer = model[1]
    layer.weight.data[59] *= 10
    layer.bias.data = (
        -layer.weight.data.sum(1) / 2 - torch.arange(classes).sqrt() * 5 - 20 * (torch.arange(classes) > 0)
    )
    radius = 1.05 * float(exact_distances(model, x, NORMS[norm][1]).max())
    result = evaluate(model, x, [0] * 12, norm=norm, radius=radius)
    assert result.robust_accuracy == 0 and answers(model, result.images).tolist() == [59] * 12


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "after",
    [
        lambda z: z + 1e5,
        lambda z: z * 1e-4,
        lambda z: z * 1e4,
        lambda z: z.masked_fill(torch.arange(5) == 2, -1e9),
        lambda z: z.masked_fill(torch.arange(5) == 2, -torch.inf),
    ],
    ids=["offset", "small", "large", "masked", "masked to -inf"],
)
def test_the_tolerance_follows_the_competing_logits(after, norm):
    model, x = linear(), greys(30)
    model[1].bias.data[2] -= 100  # out of the race, masked or not
    exact = exact_distances(model, x, NORMS[norm][1])
    radius = float(exact.quantile(0.5))
    result = evaluate(Wrapped(model, after=after), x, answers(model, x), norm=norm, radius=radius)
    clear = (exact / radius - 1).abs() > 0.02
    assert result.robust[clear].tolist() == (exact > radius)[clear].tolist()


def test_an_image_that_is_too_close_to_call_is_not_robust():
    """The rival draws level at 0.55, and gains too little to call until 0.65."""

    def logits(x):
        mean = x.flatten(1).mean(1, keepdim=True)
        return torch.cat([0 * mean + 10, 10 + (mean - 0.55) * 3e-5], 1)

    with pytest.warns(UserWarning, match="too close to call"):
        result = evaluate(
            logits, torch.tensor([0.5, 0.3]).view(2, 1, 1, 1).expand(2, 3, 4, 4), [0, 0], norm="linf", radius=0.1
        )
    assert result.robust.tolist() == [False, True]


def test_a_class_with_no_gradient_does_not_spoil_the_figure():
    model, x = linear(3), greys(20)
    model[1].weight.data[2], model[1].bias.data[2] = model[1].weight.data[0], model[1].bias.data[0] - 5
    exact = exact_distances(model, x, 1)
    result = evaluate(model, x, answers(model, x), norm="linf", radius=float(exact.quantile(0.5)))
    assert result.robust.tolist() == (exact > exact.quantile(0.5)).tolist()


def test_each_of_several_radii_is_answered_as_if_alone(card):
    classifier, x = load_model(card), greys(40)
    labels, radii = answers(classifier.module, x), [Radius("2", radius) for radius in (0, 0.1, 0.2, 0.3)]
    together = run_of(classifier, x, labels, radii)
    counts = [sum(evidence.are_robust(together, radius)) for _, radius in radii]
    assert counts == [sum(evidence.are_robust(run_of(classifier, x, labels, [each]), each.value)) for each in radii]
    assert counts[0] == 40 and len(set(counts)) > 2


def test_a_survivor_gets_many_gradients_and_refine_buys_more_for_the_close_ones(card):
    classifier, x = load_model(card), greys(30)
    labels, radii = answers(classifier.module, x), [Radius("2", 0.05)]
    plain, refined = (run_of(classifier, x, labels, radii, refine).rows for refine in (0, 25))
    survivors = [(a.gradients, b.gradients) for a, b in zip(plain, refined, strict=True) if b.searched]
    extra = {more - fewer for fewer, more in survivors}
    assert min(fewer for fewer, _ in survivors) >= 15 and (min(extra), max(extra)) == (0, 25)


def test_an_images_result_does_not_depend_on_its_company():
    model, x = rough(), batch(24) / 255
    options = {"norm": "linf", "radius": 0.02}
    whole = evaluate(model, x, answers(model, x), **options).robust
    parts = [evaluate(model, part, answers(model, part), **options).robust for part in x.flip(0).split(8)]
    assert 0 < whole.sum() < 24 and whole.tolist() == torch.cat(parts).flip(0).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_nothing_stands_that_the_attack_or_pgd_breaks(seed, tmp_path):
    """Across file sizes, preprocessing routes, class counts and logit scales."""
    rng = np.random.default_rng(seed)
    side, norm = (9, 16, 37)[seed % 3], list(NORMS)[seed % 2]
    classes, scale = rng.choice([2, 7, 60]), 10.0 ** rng.integers(-2, 3)
    route = ("resize = [16, 16]", "resize = 18\ncrop = 16\nmean = 0.4\nstd = 0.3", 'preprocess = "net.py:own"')[
        seed // 4
    ]
    (tmp_path / "net.toml").write_text(f'architecture = "net.py:net"\n{route}')
    (tmp_path / "net.py").write_text(
        "from support import *\n"
        f"net = lambda: Wrapped(seeded(tiny({classes}), {seed}), after=lambda z: z * {scale})\n"
        "own = lambda image: torch.tensor(np.asarray(image.resize((16, 16))) / 127.5 - 1).permute(2, 0, 1)\n"
    )
    model = load_model(tmp_path / "net.toml")
    pictures = [picture(100 * seed + n, (side, side)) for n in range(12)]
    steps = model.preprocessing
    if is_small := side < 16:  # then the radius is in the file's own pixels, and `attack` perturbs those in a PNG
        x = torch.stack([transforms.to_tensor(each) for each in pictures])
        mode = transforms.InterpolationMode(steps.interpolation)
        size = list(steps.resized(side, side))
        seen = Wrapped(model.module, lambda x: transforms.center_crop(transforms.resize(x, size, mode), 16).clamp(0, 1))
    else:
        x = torch.from_numpy(np.stack([steps.view(np.array(each)) for each in pictures])).permute(0, 3, 1, 2) / 255
        x, seen = x.clamp(0, 1), model.module
    labels = answers(seen, x)
    attacked = attack(model, pictures, labels=labels, norm=norm, format="png" if is_small else "npy")
    radius = 1.0001 * float(attacked.distance.nanquantile(0.25 if is_small else 0.5))
    robust = evaluate(model, pictures, labels, norm=norm, radius=radius).robust
    assert not (robust & (attacked.distance <= radius)).any()
    assert not (robust & pgd_breaks(seen, x, labels, norm, radius * (0.9 if is_small and steps.own_view else 1))).any()


def test_nan_after_the_first_success_is_marked():
    model, x = linear(), greys(1)
    exact = float(exact_distances(model, x, 2))

    def fails_near_the_boundary(images):
        size = (images - x).flatten(1).norm(dim=1)
        return model(images) * torch.where((size / exact - 1).abs() < 0.2, torch.nan, 1)[:, None].detach()

    result = attack(fails_near_the_boundary, x, format="npy", overshoot=0.5, refine=5)
    assert result.status == ("fooled",) and result.gradient_check == ("interrupted",)


@pytest.mark.parametrize(("name", "radius", "exact"), [("exact_02", 0.2, 6367), ("exact_04", 0.4, 1683)])
def test_an_exact_answer_is_met_within_a_tenth_of_a_point(name, radius, exact, data):
    run = run_of(load_model(data / f"published/{name}.toml"), *digits(data), [Radius("inf", radius)])
    assert exact <= sum(evidence.are_robust(run, radius)) <= exact + 10
    assert np.mean([row.gradients for row in run.rows]) <= 100


def test_the_hardened_networks_stand_no_better_than_under_autoattack(data):
    standing = 0
    for name, known in json.loads((data / "hardened/peers.json").read_text()).items():
        model, arrays = load_model(data / f"hardened/{name}.toml"), np.load(data / f"hardened/{name[:5]}.npz")
        for norm, case in known.items():
            count = int(
                evaluate(model, arrays["images"], arrays["labels"], norm=norm, radius=case["radius"]).robust.sum()
            )
            assert count <= case["autoattack_robust"] + 1
            standing += count
    assert standing <= 574


@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.06), ("l2", 1.0)])
def test_pgd_breaks_no_survivor_of_a_deep_network(norm, radius, data):
    model, (x, labels) = load_model(data / "hardened/mnist_mlp.toml"), digits(data)
    x, labels = (each[[*range(997), 4660, 6244, 7531]] for each in (x, labels))
    robust = evaluate(model, x, labels, norm=norm, radius=radius).robust
    assert robust.sum() > 100 and not (robust & pgd_breaks(model.module, x, labels, norm, radius)).any()


@pytest.mark.parametrize(
    ("name", "radius", "known"),
    [
        ("half_frozen", 0.12, 46),
        ("squeezed", 0.1, 10),
        ("winners", 0.1, 53),
        ("offset", 0.07, 38),
        ("binarised", 0.45, 71),
    ],
)
def test_a_defence_stands_no_better_than_with_its_gradient_repaired(name, radius, known, data):
    model, arrays = load_model(data / f"defences/{name}.toml"), np.load(data / "hardened/mnist.npz")
    x, labels = torch.from_numpy(arrays["images"])[:, None] / 255, torch.from_numpy(arrays["labels"])
    result = evaluate(model, x, labels, norm="linf", radius=radius)
    assert (result.images - x).abs().max() <= radius
    assert result.robust.sum() <= (answers(model.module, result.images) == labels).sum() <= known


def test_an_ensemble_of_softmaxes_stands_no_better_than_under_an_attack_on_its_members_logits(data):
    members = nn.ModuleList(
        load_model(data / f"hardened/mnist_{name}.toml").module for name in ("mlp", "pgd", "certified")
    )
    ensemble = Wrapped(members, after=lambda z: (4 * z).softmax(-1).mean(0).log())
    members.forward = lambda x: torch.stack([member(x) for member in members])
    (x, labels), radius = digits(data, 60), 0.25
    standing = answers(ensemble, x) == labels
    for rivals in ensemble(x).argsort(1, descending=True)[:, 1:4].T:
        point = x.clone()
        for step in range(60):
            logits = members(point.requires_grad_())
            gaps = (logits[:, range(60), labels] - logits[:, range(60), rivals]).clamp_min(-1)
            point = point.detach() - radius / (1 + step / 3) * torch.autograd.grad(gaps.sum(), point)[0].sign()
            point = point.clamp(x - radius, x + radius).clamp(0, 1)
            standing &= answers(ensemble, point) == labels
    assert evaluate(ensemble, x, labels, norm="linf", radius=radius).robust.sum() <= standing.sum() < 60
