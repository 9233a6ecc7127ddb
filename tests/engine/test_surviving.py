"""--survive, in attack and in verify, against services that are written here."""

import json
import random
from statistics import fmean

import numpy as np
import pytest
import torch
from PIL import Image
from support import batch, deepfool, picture, promised_uploads, random_upload, rows, tiny, write_pictures
from torchvision import transforms

from deepfool_cli import attack

pytestmark = pytest.mark.quick

BOTH = ("--survive", "jpeg:70", "--survive", "scale:0.6")
NORMALISED = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])])


def answer(image):
    """The tiny card's."""
    crop = transforms.CenterCrop(16)(transforms.Resize(20)(image))
    return int(tiny()(NORMALISED(crop)[None]).argmax())


@pytest.fixture
def inputs(tmp_path):
    return write_pictures(tmp_path / "in", [f"{number}.png" for number in range(5)], (64, 48))


@pytest.mark.parametrize(
    ("quality", "factor", "options"),
    [
        (70, 0.6, ""),
        (50, None, "--norm linf"),
        (None, 0.4, "--format jpeg"),
        (70, 0.6, "--target eel"),
        (70, 0.6, "--radius linf:60/255 --mask 0,0,0.8,1"),
    ],
)
def test_files_survive_the_promised_uploads_and_fresh_ones(quality, factor, options, inputs, card, out):
    service = ["--survive", f"jpeg:{quality}"] * bool(quality) + ["--survive", f"scale:{factor}"] * bool(factor)
    deepfool("attack", inputs, "-o", out, "-m", card, *service, *options.split())
    rng, fresh = random.Random(0), []
    assert {row["status"] for row in rows(out)} - {"misclassified"} == {"fooled"}
    for row in (row for row in rows(out) if row["output"]):
        file = Image.open(out / row["output"])
        wanted = {4} if "--target" in options else set(range(5)) - {int(row["clean_class"])}
        assert set(map(answer, [file, *promised_uploads(file, quality, factor)])) <= wanted
        fresh += [answer(random_upload(file, quality, factor, rng)) in wanted for _ in range(20)]
    assert fmean(fresh) >= 0.9
    deepfool("verify", out, "-m", card)


def test_a_models_own_input_is_stretched_back_after_it_is_shrunk():
    x = torch.from_numpy(np.stack([picture(seed, (16, 16)) for seed in range(4)])).permute(0, 3, 1, 2)
    result = attack(tiny(), x, survive="scale:0.5")
    for image, clean in zip(result.images, result.clean_class, strict=True):
        small = transforms.functional.to_pil_image(image).resize((8, 8), Image.BICUBIC)
        assert tiny()(transforms.ToTensor()(small.resize((16, 16), Image.BILINEAR))[None]).argmax() != clean


def test_a_file_that_cannot_survive_is_not_fooled():
    """An upload of one pixel leaves only the mean colour, and one pixel of the file cannot move that."""
    x = batch(1)
    weak = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2, bias=True))
    weak[1].weight.data.zero_()[1, 0] = 10
    x[0, 0] = 0
    weak[1].bias.data = torch.tensor([5.0, 0])
    assert attack(weak, x, mask=(0, 0, 1, 1)).status == ("fooled",)
    assert attack(weak, x, mask=(0, 0, 1, 1), survive="scale:0.05", max_iter=10).status == ("not_fooled",)


def test_verify_repeats_the_promised_uploads(inputs, card, out):
    deepfool("attack", inputs, "-o", out, "-m", card)
    (out / "run.json").write_text((out / "run.json").read_text().replace('"survive": []', '"survive": ["jpeg:20"]'))
    named = dict(line.split(": ", 1) for line in deepfool("verify", out, "-m", card, code=1).stdout.splitlines())
    files = {row["output"]: int(row["clean_class"]) for row in rows(out)}
    sent = {name: promised_uploads(Image.open(out / name), 20, None) for name in files}
    assert set(named) == {name for name, clean in files.items() if clean in map(answer, sent[name])}
    assert all("saved as a JPEG of quality" in fault for fault in named.values())


@pytest.mark.parametrize("options", [(), BOTH])
def test_verify_measures_any_runs_files_on_seeded_uploads(options, inputs, card, out):
    deepfool("attack", inputs, "-o", out, "-m", card, *options)
    (run,) = json.loads(deepfool("verify", out, "-m", card, *BOTH, "--json").stdout)["runs"]
    share, rng = fmean(file["survived"] for file in run["files"]), random.Random(1)
    independent = fmean(
        answer(random_upload(Image.open(out / row["output"]), 70, 0.6, rng)) != int(row["clean_class"])
        for row in rows(out)
        for _ in range(40)
    )
    assert share == pytest.approx(independent, abs=0.15) and (share > 0.9) == bool(options)
    assert deepfool("verify", out, "-m", card, *BOTH).stdout.startswith(f"{round(100 * share)} of 100 ")


def test_verify_can_send_an_evaluations_floats(inputs, card, out):
    deepfool("evaluate", inputs, "-o", out, "-m", card, "-q")
    assert " of 100 " in deepfool("verify", out, "-m", card, *BOTH).stdout


def test_a_run_resumes_however_its_service_is_spelled_and_passes_no_gate(inputs, card, out):
    command = ("attack", inputs / "0.png", "-o", out, "-m", card)
    deepfool(*command, *BOTH)
    assert "1 already done" in deepfool(*command, "--survive", "Scale:.60", "--survive", "JPG:70").stderr
    assert "--survive jpeg:70 and scale:0.6, not jpeg:70" in deepfool(*command, *BOTH[:2], code=2).stderr
    gate = deepfool("report", out, "--radius", "0.001", "--fail-under", "0", "--allow-unlabelled", code=3)
    assert "survive an upload" in gate.stderr and "also after jpeg:70 and scale:0.6" in gate.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *((f"--survive {text}", "jpeg:Q with") for text in ("jpeg", "jpeg:0", "jpeg:0.7", "scale:60", "webp:80")),
        ("--survive jpeg:70 --survive jpeg:80", "twice"),
        ("--survive jpeg:70 --format npy", "not a picture"),
        ("--survive jpeg:70 --method fgsm", "own search"),
    ],
)
def test_a_senseless_service_is_refused(options, cause, inputs, card, out):
    assert cause in deepfool("attack", inputs, "-o", out, "-m", card, *options.split(), code=2).stderr
    assert not out.exists()
