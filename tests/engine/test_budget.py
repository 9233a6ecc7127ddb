"""attack --radius, against closed forms and the pixels of the saved files."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import affine, batch, deepfool, exact_distances, greys, linear, picture, rows, tiny

from deepfool_cli import attack, load_model

pytestmark = pytest.mark.quick

NORMS = {"l2": (2, 2), "linf": (np.inf, 1)}  # each with its order and its dual's


@pytest.mark.parametrize("norm", NORMS)
def test_an_affine_model_is_fooled_exactly_where_it_can_be(norm):
    model, x = linear(), greys(20)
    exact = exact_distances(model, x, NORMS[norm][1])
    radius = float(exact.sort().values[9:11].mean())
    result = attack(model, x, radius=radius, norm=norm, format="npy")
    assert result.success.tolist() == (exact < radius).tolist() and set(result.status) == {"fooled", "not_fooled"}
    sizes = (result.images - x).double().flatten(1).norm(NORMS[norm][0], dim=1)[result.success]
    assert sizes.max() <= radius and sizes.median() > 0.99 * radius


@pytest.mark.parametrize("norm", NORMS)
def test_two_classes_get_all_the_confidence_that_the_radius_can_buy(norm):
    model, x = linear(classes=2), greys(8)
    slope = float((model[1].weight[0] - model[1].weight[1]).detach().norm(NORMS[norm][1]))
    gaps = model(x).detach().diff().abs()[:, 0]
    result = attack(model, x, radius=f"{norm}:{5 / slope}", format="npy")
    assert result.success.tolist() == (gaps < 5).tolist() and result.success.any()
    assert result.adv_prob[result.success].tolist() == pytest.approx((5 - gaps)[gaps < 5].sigmoid().tolist(), abs=0.02)


def test_a_steep_class_is_found_whatever_its_rank():
    weight = linear(classes=60)[1].weight.detach() / 1000
    weight[59] *= 1000
    x = greys(1)
    result = attack(affine(weight, -weight @ x.flatten() - torch.arange(60.0) / 2), x, radius="linf:24/255")
    assert result.adv_class.tolist() == [59]


@pytest.mark.parametrize("radius", ["l2:0.9", "l2:4", "linf:8/255", "linf:0.0313725", "linf:8.9/255"])
def test_a_file_of_any_size_spends_the_radius_and_no_more(radius, card, tmp_path, out):
    (tmp_path / "in").mkdir()
    for seed, size in enumerate([(9, 12), (16, 16), (20, 20), (40, 30), (33, 97), (150, 120)]):
        picture(seed, size).save(tmp_path / f"in/{seed}.png")
    deepfool("attack", tmp_path / "in", "-o", out, "-m", card, "--radius", radius)
    order, limit = (2, 255 * float(radius[3:])) if "l2" in radius else (np.inf, 8)
    fooled = [row for row in rows(out) if row["output"]]
    assert len(fooled) >= 2
    for row in fooled:
        change = np.array(Image.open(out / row["output"]), float) - np.array(Image.open(row["input"]))
        assert 0.97 * limit <= np.linalg.norm(change.ravel(), order) <= limit
    deepfool("verify", out, "-m", card)


@pytest.mark.parametrize("options", [{}, {"norm": "linf"}, {"margin": 0.5}, {"target": 2}])
def test_it_fools_all_that_the_default_method_fools_within_the_radius(options, card):
    model, images, options = load_model(card), [picture(seed) for seed in range(8)], {"norm": "l2"} | options
    sizes = getattr(attack(model, images, **options), options["norm"])
    radius = float(sizes.nanmedian()) * 1.02
    result = attack(model, images, radius=radius, **options)
    assert result.success[sizes <= radius].all() and getattr(result, options["norm"])[result.success].max() <= radius


def test_a_radius_that_the_mask_cannot_hold_still_fools(card):
    assert attack(load_model(card), [picture(0), picture(1)], radius="l2:5", mask=(15, 10, 21, 16)).success.all()


def test_a_number_needs_its_norm():
    with pytest.raises(ValueError, match="its norm"):
        attack(tiny(), batch(1), radius=8 / 255)


def test_a_target_is_reached_with_confidence_in_forty_gradients():
    result = attack(tiny(), batch(8), radius="linf:120/255", target=3)
    attacked = result.clean_class != 3
    assert (result.adv_class[attacked] == 3).all() and result.adv_prob[attacked].min() > 0.99
    assert result.gradients.max() <= 40


def test_a_report_says_what_was_fooled_and_gives_no_robustness(inputs, card, out):
    deepfool("attack", inputs, "-o", out, "-m", card, "--radius", "linf:40/255")
    report = json.loads(deepfool("report", out, "--json", "--html", out / "page.html").stdout)
    (run,) = report["runs"]
    assert "4 of the 4 images attacked were fooled within L∞ 40/255" in report["answer"][-1]
    assert run["robust_accuracy"] == [] and run["median_distance"] is run["rho_adv"] is None
    assert run["linf"]["mean"] == pytest.approx(40 / 255)
    gate = deepfool("report", out, "--radius", "1/255", "--fail-under", "0", "--allow-unlabelled", code=3)
    assert "fixed radius" in gate.stderr


def test_a_run_resumes_only_at_its_own_radius(inputs, card, out):
    command = ("attack", inputs, "-o", out, "-m", card, "--radius")
    deepfool(*command, "linf:40/255")
    assert "4 already done" in deepfool(*command, "40/255", "--norm", "Linf").stderr
    assert "--radius 0.15686" in deepfool(*command, "linf:41/255", code=2).stderr


def test_verify_names_a_file_beyond_the_radius(inputs, card, out):
    deepfool("attack", inputs, "-o", out, "-m", card, "--radius", "l2:4")
    (out / "run.json").write_text((out / "run.json").read_text().replace('"budget": 4.0', '"budget": 3.9'))
    assert deepfool("verify", out, "-m", card, code=1).stdout.count("than the radius") == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--radius 0.5", "its norm"),
        ("--radius linf:8", "8/255"),
        ("--radius l2:0", "more than 0"),
        ("--radius linf:0.5/255", "at least 1/255"),
        ("--radius l2:1 --norm linf", "one norm"),
        ("--radius l2:1 --radius l2:2", "one value"),
        ("--radius l2:1 --format jpeg", "JPEG"),
        ("--radius l2:1 --method paper", "own search"),
        ("--radius l2:1 --refine 5", "own search"),
    ],
)
def test_a_senseless_combination_is_refused(options, cause, inputs, card, out):
    assert cause in deepfool("attack", inputs, "-o", out, "-m", card, *options.split(), code=2).stderr
    assert not out.exists()
