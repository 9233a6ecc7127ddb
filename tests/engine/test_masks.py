"""--mask, against closed forms and the pixels of the saved files."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import Wrapped, batch, deepfool, exact_distances, greys, linear, picture, rows, tiny

from deepfool_cli import attack, evaluate, load_model

pytestmark = pytest.mark.quick

BOX = (2, 3, 10, 12)
INSIDE = torch.zeros(16, 16, dtype=torch.bool)
INSIDE[3:12, 2:10] = True


def distances_inside(model, x, dual):
    frozen = (Wrapped(model, lambda image, own=own: image.where(INSIDE, own)) for own in x)
    return torch.cat([exact_distances(each, own[None], dual) for each, own in zip(frozen, x, strict=True)])


def changed(out, row):
    source, file = (np.asarray(Image.open(path).convert("RGB")) for path in (row["input"], out / row["output"]))
    return (source != file).any(2)


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
@pytest.mark.parametrize("method", ["fast", "paper"])
def test_an_affine_model_gets_the_least_change_inside_the_mask(method, norm, dual):
    model, x = linear(), greys(12)
    result = attack(model, x, mask=BOX, method=method, norm=norm, format="npy")
    ratios = result.distance / distances_inside(model, x, dual)
    assert ratios.min() > 0.999 and ratios.median() < 1.05
    assert (result.images - x)[..., ~INSIDE].abs().max() < 1e-7


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_evaluate_gives_the_exact_answer_inside_the_mask(norm, dual):
    model, x = linear(), greys(20)
    exact = distances_inside(model, x, dual)
    radius = float(exact.sort().values[9:11].mean())
    result = evaluate(model, x, model(x).argmax(1), norm=norm, radius=radius, mask=INSIDE)
    assert result.robust.tolist() == (exact > radius).tolist() and "mask" in str(result)
    assert (result.images - x)[..., ~INSIDE].abs().max() < 1e-7


def test_a_patch_that_no_colours_can_use_still_gets_a_figure():
    model, x = linear(), batch(30) / 255
    logits = model(x).detach()
    slopes = model[1].weight.view(5, 3, 16, 16)[:, :, 0, 0]
    slopes = slopes[None] - slopes[logits.argmax(1), None]
    pixel = x[:, None, :, 0, 0]
    gains = torch.maximum(slopes * (1 - pixel), -slopes * pixel).sum(2)
    robust = (logits + gains).argmax(1) == logits.argmax(1)
    result = evaluate(model, x, logits.argmax(1), norm="linf", radius=1, mask=(0, 0, 1, 1))
    assert result.robust.tolist() == robust.tolist() and 0 < robust.sum() < 30


def test_an_approach_that_fails_inside_a_mask_claims_no_distance():
    result = attack(linear(), batch(30), mask=(0, 0, 1, 1), max_iter=5)
    assert "not_fooled" in result.status and result.searched.isnan().all()


def test_a_small_file_is_evaluated_inside_the_mask_in_its_own_pixels(card):
    model, images = load_model(card), [picture(seed, (12, 10)) for seed in range(6)]
    result = evaluate(model, images, attack(model, images).clean_class, norm="linf", radius=0.5, mask="3,2,9,8")
    change = (result.images - torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255).abs()
    assert not result.robust.all() and change.max() > 0.01
    change[..., 2:8, 3:9] = 0
    assert change.max() < 1e-7


OPTIONS = ["", "--norm linf --refine 3", "--method paper", "--method fgsm", "--radius l2:2", "--survive jpeg:80"]


@pytest.mark.parametrize("options", OPTIONS)
def test_no_pixel_outside_a_stretched_picture_changes(options, card, tmp_path, out):
    rng = np.random.default_rng(len(options))
    (mask := Image.fromarray(rng.random((5, 6)) < 0.6)).save(tmp_path / "mask.png")
    (tmp_path / "in").mkdir()
    for seed in range(5):
        picture(seed, tuple(map(int, rng.integers(12, 70, 2)))).save(tmp_path / f"in/{seed}.png")
    deepfool("attack", tmp_path / "in", "-o", out, "-m", card, "--mask", tmp_path / "mask.png", *options.split())
    fooled = [row for row in rows(out) if row["output"]]
    assert len(fooled) >= 3
    for where in (changed(out, row) for row in fooled):
        assert where.any() and not where[~np.asarray(mask.resize(where.shape[::-1], Image.NEAREST))].any()
    deepfool("verify", out, "-m", card)


@pytest.mark.parametrize("command", ["attack --size model", "evaluate --radius l2:3"])
def test_a_crop_is_masked_where_its_picture_is(command, inputs, card, out):
    """40 x 30 is resized to 26 x 20, and the crop begins at column 5. So half of its columns are in the left half."""
    deepfool(*command.split(), inputs, "-o", out, "-m", card, "--mask", "0,0,0.5,1")
    folder = out / "l2" if "evaluate" in command else out
    fooled = [row for row in rows(folder) if row["output"]]
    assert fooled
    for row in fooled:
        crop = np.asarray(Image.open(row["input"]).resize((26, 20), Image.BILINEAR).crop((5, 2, 21, 18)))
        path = folder / row["output"]
        change = np.abs((255 * np.load(path) if path.suffix == ".npy" else np.array(Image.open(path), float)) - crop)
        assert change[:, :8].max() > 0.1 and change[:, 8:].max() < 1e-3
    deepfool("verify", out, "-m", card)


def test_an_evaluation_does_not_wear_a_small_mask_away(inputs, card):
    assert (
        "mask 18,14,20,16"
        in deepfool("evaluate", inputs, "-m", card, "--mask", "18,14,20,16", "--radius", "l2:1").stdout
    )


def test_an_attack_inside_a_mask_passes_no_gate(inputs, card, out):
    """Of a crop, it changes only the pixels that lie wholly inside, so its distances can be too large."""
    deepfool("attack", inputs, "-o", out, "-m", card, "--size", "model", "--mask", "0,0,0.5,1")
    gate = deepfool("report", out, "--radius", "0.01", "--fail-under", "0", "--allow-unlabelled", "--json", code=3)
    report = json.loads(gate.stdout)
    (run,) = report["runs"]
    assert "4 of the 4 images attacked were fooled" in report["answer"][-1]
    assert run["median_distance"] is run["robust_accuracy"][0]["accuracy"] is None
    assert "evaluate --mask" in gate.stderr


def test_every_form_of_a_mask_gives_one_result(tmp_path):
    (image := Image.fromarray(INSIDE.numpy())).convert("RGB").resize((64, 32), Image.NEAREST).save(tmp_path / "m.png")
    forms = ["2, 3, 10, 12", (0.125, 0.1875, 0.625, 0.75), tmp_path / "m.png", image, INSIDE[None, None].float()]
    expected = attack(tiny(), batch(3), mask=BOX).images
    for form in [*forms, INSIDE.numpy().astype(np.uint8), 255 * INSIDE.numpy()[..., None], (2.0, 3, 10, 12)]:
        assert attack(tiny(), batch(3), mask=form).images.equal(expected)
    with pytest.raises(ValueError, match="picture for all the images"):
        attack(tiny(), batch(3), mask=INSIDE.expand(3, 1, 16, 16))


@pytest.mark.parametrize("command", ["attack", "evaluate"])
@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ("black.png", "no white"),
        ("clear.png", "transparent"),
        ("missing.png", "missing.png"),
        ("1,2,3", "LEFT,TOP"),
        ("9,0,3,9", "LEFT,TOP"),
        ("0,0,4,30", "nothing that the model sees"),
        ("100,100,200,200", "nothing that the model sees"),
    ],
)
def test_a_useless_mask_is_refused_before_any_work(command, mask, cause, inputs, card, out, tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "black.png")
    Image.new("LA", (8, 8), (255, 0)).save(tmp_path / "clear.png")
    assert cause in deepfool(command, inputs, "-o", out, "-m", card, "--mask", mask, cwd=tmp_path, code=2).stderr
    assert not list(out.rglob("run.json"))


def test_an_input_that_the_box_misses_is_an_error_among_others(inputs, card, out):
    picture(9, (200, 150)).save(inputs / "large.png")
    deepfool("attack", inputs, "-o", out, "-m", card, "--mask", "50,0,150,150", code=1)
    assert [row["name"] for row in rows(out) if row["status"] != "error"] == ["large.png"]


def test_a_run_knows_its_mask_by_content(inputs, card, out, tmp_path):
    Image.fromarray(INSIDE.numpy()).save(tmp_path / "mask.png")
    command = ("attack", inputs, "-o", out, "-m", card, "--mask")
    deepfool(*command, tmp_path / "mask.png")
    Image.open(shutil.move(tmp_path / "mask.png", tmp_path / "moved.png")).convert("L").save(tmp_path / "mask.bmp")
    assert "4 already done" in deepfool(*command, tmp_path / "mask.bmp").stderr
    Image.fromarray(~INSIDE.numpy()).save(tmp_path / "mask.bmp")
    assert "--mask 16 x 16 picture" in deepfool(*command, tmp_path / "mask.bmp", code=2).stderr


def test_verify_names_a_change_outside_the_mask(inputs, card, out):
    deepfool("attack", inputs, "-o", out, "-m", card)
    manifest = json.loads((out / "run.json").read_text())
    manifest["settings"]["mask"] = {"name": "0,0,20,30"}
    (out / "run.json").write_text(json.dumps(manifest))
    assert deepfool("verify", out, "-m", card, code=1).stdout.count("outside the mask") == 4


def test_a_masked_run_is_not_gated_on_an_unmasked_baseline(inputs, card, out):
    command = ("evaluate", inputs, "-m", card, "--radius", "l2:0.1", "--allow-unlabelled")
    deepfool(*command, "-o", out)
    assert "mask" in deepfool(*command, "--mask", "0,0,20,30", "--baseline", out, "-q", code=3).stderr
