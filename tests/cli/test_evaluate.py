import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import deepfool, rows, srun

from deepfool_cli import load_model

LINEAR = """
from support import *

def net():
    weight = torch.randn(5, 768, generator=torch.Generator().manual_seed(0))
    return Wrapped(affine(weight, -weight.sum(1) / 2), before={before}, after={after})
"""


def linear_card(folder, before="torch.clone", after="torch.clone"):
    (folder / "net.py").write_text(LINEAR.format(before=before, after=after))
    (folder / "net.toml").write_text('architecture = "net.py:net"\nresize = [16, 16]')
    return folder / "net.toml"


def grey_noise(folder, count=40, side=16):
    """Far from 0 and 1, so nothing is clipped."""
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(90, 166, (count, side, side, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number:02}.png")
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def exact_distances(model, x, dual):
    weight = torch.autograd.functional.jacobian(lambda image: model(image[None])[0], x[0]).flatten(1)
    logits = model(x).detach()
    slopes = (weight - weight[logits.argmax(1), None]).norm(dual, dim=2)
    return ((logits.amax(1, keepdim=True) - logits) / slopes).nan_to_num(9).amin(1)


def evaluate(*arguments, **options):
    return json.loads(deepfool("evaluate", *arguments, "--json", **options).stdout)


def test_a_norm_left_from_another_model_cannot_pass_a_gate_and_missing_labels_are_said(tmp_path, out):
    grey_noise(tmp_path / "in", count=6)
    common = (tmp_path / "in", "-m", linear_card(tmp_path), "-o", out, "-q", "--radius", "l2:0.05")
    gate = ("--radius", "linf:0.001", "--fail-under", 0)
    assert "6 images have no label" in deepfool("evaluate", *common, *gate).stderr
    deepfool("report", out, *gate)
    linear_card(tmp_path, after="torch.neg")
    deepfool("evaluate", *common, "--overwrite")
    assert "different models" in deepfool("report", out, *gate, code=2).stderr


def test_both_norms_give_the_closed_form_and_an_ordinary_run_each(tmp_path, out):
    x, card = grey_noise(tmp_path / "in"), linear_card(tmp_path)
    radii = ("--radius", "l2:0.05", "--radius", "L2:0.1", "--radius", "linf:0.7/255")
    found = evaluate(tmp_path / "in", "-m", card, "-o", out, *radii)
    for run, dual in zip(found["runs"], (2, 1), strict=True):
        exact = exact_distances(load_model(card).module, x, dual)
        for at in run["robust_accuracy"]:
            assert 0 < at["accuracy"] == int((exact > at["radius"]).sum()) / 40 < 1
    assert json.loads(deepfool("report", out, "--json").stdout) == found
    assert "40 of 40" in deepfool("verify", out / "linf", "-m", card).stderr
    assert deepfool("evaluate", tmp_path / "in", "-m", card, "-o", out, *radii).stderr.count("40 already done") == 2

    spent = {row["gradients"] for row in rows(out / "l2") if float(row["distance"]) <= 0.045}
    assert spent == {"4"}  # one for each rival, and then it stops
    said = deepfool("report", out / "l2", "--radius", 0.01, "--fail-under", 0, code=3).stderr
    assert "did not ask about this radius" in said


def test_a_small_file_is_perturbed_in_its_own_pixels(tmp_path, out):
    x, card = grey_noise(tmp_path / "in", 8, side=4), linear_card(tmp_path)
    evaluate(tmp_path / "in", "-m", card, "-o", out)
    model, enlarged = load_model(card).module, lambda x: torch.nn.functional.interpolate(x, 16, mode="bilinear")
    exact = exact_distances(lambda small: model(enlarged(small)), x, 2)
    found = [float(row["distance"]) for row in rows(out / "l2")]
    assert found == pytest.approx(exact.tolist(), abs=0.012)  # Pillow rounds the enlarged source
    assert "8 of 8" in deepfool("verify", out / "l2", "-m", card).stderr


@pytest.mark.parametrize(
    "before",
    [
        "lambda x: x.detach()",
        "lambda x: x.detach() + (x - x.detach()) * torch.randn_like(x)",
        "lambda x: x.detach() + (x - x.detach()).flip(3)",
    ],
    ids=["flat", "random", "wrong"],
)
def test_a_model_whose_gradients_mislead_is_not_reported_as_robust(before, tmp_path):
    grey_noise(tmp_path / "in", 20)
    options = ("-m", linear_card(tmp_path, before), "--radius", "linf:0.01/255", "--fail-under", 0.1)
    found = evaluate(tmp_path / "in", *options, code=3)
    assert "gradients cannot be trusted" in found["answer"][0]
    assert found["runs"][0]["robust_accuracy"][0]["accuracy"] is None


def test_tonights_checkpoint_is_gated_on_last_nights_wherever_the_data_lies(tmp_path):
    grey_noise(tmp_path / "in", 20)
    card, radius = linear_card(tmp_path, after="lambda z: z + 30 * torch.eye(5)[0]"), ("--radius", "l2:0.05")
    evaluate(tmp_path / "in", "-m", card, *radius, "-o", tmp_path / "yesterday")
    (tmp_path / "in").rename(tmp_path / "moved")
    command = ("evaluate", tmp_path / "moved", "-m", card, *radius, "--baseline", tmp_path / "yesterday", "-q")
    deepfool(*command)
    linear_card(tmp_path)
    assert "fell from" in deepfool(*command, code=3).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--radius 0.5", "its norm"),
        ("--radius linf:8", "linf:8/255"),
        ("--shard 0/2", "add -o"),
        ("--max-drop 0", "--baseline"),
    ],
)
def test_a_mistake_is_named_before_any_work(options, message, inputs):
    assert message in deepfool("evaluate", inputs, *options.split(), code=2).stderr


@pytest.mark.parametrize("name", ["mnist_pgd", "cifar_certified"])
def test_hardened_networks_stand_no_better_than_under_autoattack(name, data, tmp_path):
    known, arrays = (
        json.loads((data / "hardened/peers.json").read_text())[name],
        np.load(data / f"hardened/{name[:5]}.npz"),
    )
    for number, (image, label) in enumerate(zip(arrays["images"], arrays["labels"], strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"{label}/{number}.png")
    radii = [f"--radius=l{norm}:{case['radius']}" for norm, case in known.items()]
    found = evaluate(tmp_path, "-m", data / f"hardened/{name}.toml", "--labels", "folders", *radii)
    for run in found["runs"]:
        assert 100 * run["robust_accuracy"][0]["accuracy"] <= known[run["norm"]]["autoattack_robust"] + 3


def test_under_a_launcher_the_gate_is_left_only_to_a_process_that_can_finish(tmp_path, out):
    grey_noise(tmp_path / "in", 20)
    options = ("-m", linear_card(tmp_path), "-o", out, "--radius", "l2:0.05", "--fail-under", 0)
    assert "will report" in srun(0, 2, "evaluate", tmp_path / "in", *options).stderr
    assert "unfinished" in srun(0, 2, "evaluate", tmp_path / "in/00.png", *options, code=3).stderr
