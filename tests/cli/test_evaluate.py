import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import deepfool, exact_distances, files, greys, rows, srun

import deepfool_cli
from deepfool_cli import load_model

pytestmark = pytest.mark.quick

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


def evaluate(*arguments, **options):
    return json.loads(deepfool("evaluate", *arguments, "--json", **options).stdout)


def test_a_norm_left_from_another_model_cannot_pass_a_gate_and_nor_can_missing_labels(tmp_path, out):
    grey_noise(tmp_path / "in", count=6)
    common = (tmp_path / "in", "-m", linear_card(tmp_path), "-o", out, "-q", "--radius", "l2:0.05")
    gate = ("--radius", "linf:0.001", "--fail-under", 0)
    assert "6 images with no label" in deepfool("evaluate", *common, *gate, code=3).stderr
    gate += ("--allow-unlabelled",)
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
    for run, name in zip(found["runs"], ("l2", "linf"), strict=True):  # only an example within a radius has a file
        broken = run["robust_accuracy"][-1]["broken"]
        assert len(files(out / name)) - 2 == broken == run["counts"]["fooled"] == 40 - run["counts"]["not_fooled"]
        assert run["median_distance"] is None
    assert deepfool("verify", out, "-m", card).stderr.count("fooled rows hold") == 2
    assert deepfool("evaluate", tmp_path / "in", "-m", card, "-o", out, *radii).stderr.count("40 already done") == 2

    spent = {row["gradients"] for row in rows(out / "l2") if float(row["distance"] or 1) <= 0.045}
    assert spent == {"4"}  # one for each rival, and then it stops
    said = deepfool("report", out / "l2", "--radius", 0.01, "--fail-under", 0, code=3).stderr
    assert "did not ask about this radius" in said


def test_a_small_file_is_perturbed_in_its_own_pixels(tmp_path, out):
    x, card = grey_noise(tmp_path / "in", 8, side=4), linear_card(tmp_path)
    evaluate(tmp_path / "in", "-m", card, "-o", out)
    model, enlarged = load_model(card).module, lambda x: torch.nn.functional.interpolate(x, 16, mode="bilinear")
    exact = exact_distances(lambda small: model(enlarged(small)), x, 2)
    found = [float(row["distance"]) for row in rows(out / "l2")]
    assert found == pytest.approx(exact.tolist(), rel=0.01)
    assert "8 of 8" in deepfool("verify", out / "l2", "-m", card).stderr


def test_a_small_files_example_is_stored_within_the_radius_and_verify_checks_its_distance(tmp_path, out):
    x, card = grey_noise(tmp_path / "in", 12, side=6), linear_card(tmp_path)
    model, enlarged = load_model(card).module, lambda x: torch.nn.functional.interpolate(x, 16, mode="bilinear")
    exact = exact_distances(lambda small: model(enlarged(small)), x, 1)
    radius = float(exact.quantile(0.5))
    evaluate(tmp_path / "in", "-m", card, "-o", out, "--radius", f"linf:{radius}")
    found = rows(out / "linf")
    assert [row["status"] == "fooled" for row in found] == (exact < radius).tolist()
    for row, clean in zip(found, x, strict=True):
        if row["output"]:
            example = torch.from_numpy(np.load(out / "linf" / row["output"])).permute(2, 0, 1)
            assert (example - clean).abs().max() <= radius
            assert model(enlarged(example[None])).argmax() == int(row["adv_class"])

    row, table = next(row for row in found if row["output"]), out / "linf/results.csv"
    table.write_text(table.read_text().replace(f"{row['distance']},,{row['name']}", f"0.5,,{row['name']}"))
    assert f"linf/{row['output']}: its distance" in deepfool("verify", out, "-m", card, code=1).stdout


def test_floats_off_the_grid_are_kept_and_the_api_gives_the_commands_figure(tmp_path, out):
    card, x = linear_card(tmp_path), greys(30)
    model = load_model(card)
    np.savez(tmp_path / "x.npz", images=x.numpy(), labels=model.module(x).argmax(1).numpy())
    command = (tmp_path / "x.npz", "-m", card, "-o", out, "--radius", "linf:0.6/255")
    evaluate(*command)
    x += (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) - 0.5) * 0.9 / 255  # rounds to the same
    np.savez(tmp_path / "x.npz", images=x.numpy(), labels=(labels := model.module(x).argmax(1)).numpy())
    found = evaluate(*command)
    for row, clean in zip(rows(out / "linf"), x.permute(0, 2, 3, 1).numpy(), strict=True):
        assert not row["output"] or np.abs(np.load(out / "linf" / row["output"]) - clean).max() <= 0.6 / 255
    deepfool("verify", out, "-m", card)
    result = deepfool_cli.evaluate(model, x, labels, norm="linf", radius=0.6 / 255)
    assert result.robust.tolist() == (exact_distances(model.module, x, 1) > 0.6 / 255).tolist()
    assert (result.robust_accuracy, str(result)) == (
        found["runs"][0]["robust_accuracy"][0]["accuracy"],
        *found["answer"],
    )


def test_the_report_is_on_the_inputs_that_were_given(tmp_path, out):
    grey_noise(tmp_path / "val", 7), grey_noise(tmp_path / "test", 3, side=17)
    for name, count in (("val", 7), ("test", 3)):
        found = evaluate(tmp_path / name, "-m", linear_card(tmp_path), "-o", out, "--radius", "l2:0.05")
        assert found["runs"][0]["inputs"] == count


@pytest.mark.parametrize(
    ("before", "side", "cause"),
    [
        ("through_numpy", 16, "outside PyTorch"),
        ("with_backward(lambda w: w * torch.randn_like(w))", 16, "custom backward"),
        ("with_backward(lambda w: w.flip(3))", 8, "custom backward"),
    ],
    ids=["flat", "random", "wrong, on small files"],
)
def test_a_model_whose_gradients_mislead_is_not_reported_as_robust(before, side, cause, tmp_path):
    grey_noise(tmp_path / "in", 20, side)
    options = ("-m", linear_card(tmp_path, before), "--radius", "linf:0.01/255", "--fail-under", 0.1)
    found = evaluate(tmp_path / "in", *options, "--allow-unlabelled", code=3)
    assert "gradients cannot be trusted" in found["answer"][0] and cause in found["answer"][0]
    assert found["runs"][0]["robust_accuracy"][0]["accuracy"] is None


def test_a_preprocess_that_scales_each_picture_by_itself_gives_no_figure(tmp_path):
    grey_noise(tmp_path / "in", 4)
    card = linear_card(tmp_path)
    card.write_text(card.read_text() + '\npreprocess = "own.py:preprocess"')
    (tmp_path / "own.py").write_text(
        "import numpy as np, torch\n"
        "def preprocess(image):\n"
        "    x = torch.tensor(np.asarray(image.resize((16, 16)))).permute(2, 0, 1).float()\n"
        "    return (x - x.mean()) / (x.std() + 1)\n"
    )
    found = evaluate(tmp_path / "in", "-m", card, "--radius", "linf:8/255")
    assert "own units" in found["runs"][0]["robust_accuracy"][0]["reason"]


def test_tonights_checkpoint_is_gated_on_last_nights_wherever_the_data_lies(tmp_path):
    grey_noise(tmp_path / "in", 20)
    card, radius = linear_card(tmp_path, after="lambda z: z + 30 * torch.eye(5)[0]"), ("--radius", "l2:0.05")
    evaluate(tmp_path / "in", "-m", card, *radius, "-o", tmp_path / "yesterday")
    (tmp_path / "in").rename(tmp_path / "moved")
    command = ("evaluate", tmp_path / "moved", "-m", card, *radius, "--baseline", tmp_path / "yesterday", "-q")
    command += ("--allow-unlabelled",)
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


def test_a_baseline_with_a_norm_or_a_radius_that_the_run_lacks_fails_the_gate(tmp_path, out):
    grey_noise(tmp_path / "in", 4)
    common = (tmp_path / "in", "-m", linear_card(tmp_path), "--radius", "l2:0.05")
    evaluate(*common, "--radius", "l2:0.1", "--radius", "linf:0.001", "-o", out)
    said = deepfool("evaluate", *common, "--baseline", out, "--allow-unlabelled", "-q", code=3).stderr
    assert "is in L∞, and no run is" in said and "was not measured at L2 0.1" in said


@pytest.mark.slow
def test_under_a_launcher_the_first_process_gates_and_shards_agree_with_one_run(tmp_path, out):
    grey_noise(tmp_path / "in", 20)
    common = (tmp_path / "in", "-m", linear_card(tmp_path), "--radius", "l2:0.05", "--json")
    options = (*common, "-o", out, "--fail-under", 1, "--allow-unlabelled")
    assert "will report" in srun(1, 2, "evaluate", *options).stderr
    sharded = json.loads(srun(0, 2, "evaluate", *options, code=3).stdout)
    assert sharded["answer"] == evaluate(*common)["answer"]


@pytest.mark.slow
def test_the_first_process_fails_if_the_others_never_come(tmp_path, out):
    grey_noise(tmp_path / "in", 8)
    program = "from deepfool_cli import cli, evaluation; evaluation.WAIT_SECONDS = 0; cli.main()"
    options = ("-m", linear_card(tmp_path), "-o", out, "--radius", "l2:0.05", "--fail-under", 0, "--allow-unlabelled")
    said = srun(0, 2, "evaluate", tmp_path / "in", *options, code=3, command=[sys.executable, "-c", program]).stderr
    assert "never came" in said and "unfinished" in said
