import io
import json
import shutil

import pytest
import torch
from PIL import Image
from support import deepfool, rows, tiny

from deepfool_cli import load_model

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("options", [{}, {"size": "model"}, {"format": "npy"}, {"format": "jpeg"}])
def test_an_untouched_run_holds_after_it_and_its_sources_have_moved(options, attack, inputs, card, out, tmp_path):
    attack(inputs, **options)
    shutil.rmtree(inputs / "a")
    done = deepfool("verify", shutil.move(out, tmp_path / "moved"), "-m", card)
    assert done.stdout == "" and "4 of 4" in done.stderr


def test_a_replaced_a_recompressed_a_deleted_and_an_outside_file_are_named(attack, inputs, card, out, tmp_path):
    attack(inputs)
    shutil.copy(inputs / "a/one.png", out / "a/one.png")
    Image.open(out / "a/two.png").save(lossy := io.BytesIO(), "JPEG", quality=90)
    Image.open(lossy).save(out / "a/two.png")
    (out / "b/three.png").unlink()
    shutil.move(out / "four.png", tmp_path)
    (out / "results.csv").write_text((out / "results.csv").read_text().replace(",four.png", ",../four.png"))
    named = dict(line.split(": ", 1) for line in deepfool("verify", out, "-m", card, code=1).stdout.splitlines())
    assert list(named) == ["a/one.png", "a/two.png", "b/three.png", "../four.png"]
    assert "missing" in named["b/three.png"] and "outside" in named["../four.png"]


def test_a_folder_never_makes_verify_run_code(attack, inputs, out):
    attack(inputs)
    assert "add --model" in deepfool("verify", out, code=2).stderr
    manifest = json.loads((out / "run.json").read_text())
    manifest["settings"]["model"] = "support:tiny"
    (out / "run.json").write_text(json.dumps(manifest))
    assert "unknown model" in deepfool("verify", out, code=2).stderr


def test_changed_weights_are_not_mistaken_for_another_model(attack, inputs, card, out, tmp_path):
    torch.save(tiny().state_dict(), tmp_path / "w.pt")
    attack(inputs, weights=str(tmp_path / "w.pt"))
    torch.save({key: -value for key, value in tiny().state_dict().items()}, tmp_path / "w.pt")
    assert "the model has changed" in deepfool("verify", out, "-m", card, code=2).stderr


def test_transfer_is_measured_against_the_other_models_own_answers(attack, inputs, card, out, tmp_path):
    attack(inputs, size="model", overshoot=0.5)
    state = tiny().state_dict()
    torch.save(state | {"5.bias": state["5.bias"] + torch.tensor([0.5, 0, -0.5, 0.3, 0])}, tmp_path / "w.pt")
    other = load_model(card, weights=tmp_path / "w.pt").module

    def answer(image):
        return other(torch.tensor(bytearray(image.tobytes())).view(1, 16, 16, 3).permute(0, 3, 1, 2) / 255).argmax()

    sources = [Image.open(row["input"]).resize((26, 20), Image.BILINEAR).crop((5, 2, 21, 18)) for row in rows(out)]
    count = sum(answer(x) != answer(Image.open(out / row["output"])) for x, row in zip(sources, rows(out), strict=True))
    assert deepfool("verify", out, "-m", card, "--weights", tmp_path / "w.pt").stdout.startswith(f"{count} of 4 ")
    (run,) = json.loads(deepfool("verify", out, "-m", card, "--weights", tmp_path / "w.pt", "--json").stdout)["runs"]
    assert [file["source_answer"] for file in run["files"]] == list(map(answer, sources))
    assert sum(file["fools"] for file in run["files"]) == count and not run["own_model"]
