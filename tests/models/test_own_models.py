"""Fine-tuned checkpoints, saved models and other people's preprocessing, with no wrapper."""

import json
import re
import runpy

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import batch, deepfool, picture, rows, seeded, tiny, write_pictures
from torch import nn
from torchvision import transforms

from deepfool_cli import attack, load_model
from deepfool_cli.errors import UsageError


def loaded(model, architecture, tmp_path):
    torch.save(model.eval().state_dict(), tmp_path / "w.pt")
    return load_model(architecture, weights=tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("architecture", "place", "width", "first"),
    [("resnet18", "fc", 512, nn.ReLU()), ("mobilenet_v2", "classifier.1", 1280, nn.Dropout())],
)
def test_a_head_with_dropout_or_relu_loads_where_they_are_alike(architecture, place, width, first, tmp_path):
    model, x = torchvision.models.get_model(architecture), batch(1, side=64) / 255
    model.set_submodule(place, nn.Sequential(first, nn.Linear(width, 3)))
    classifier = loaded(model, architecture, tmp_path)
    assert torch.equal(classifier.module.module(x), model(x)) and f"{place}.0" in classifier.assumptions[0]


def test_a_head_is_not_guessed_where_dropout_and_relu_differ(tmp_path):
    model = torchvision.models.mobilenet_v3_small()
    model.classifier = nn.Sequential(nn.ReLU(), nn.Linear(576, 3))
    with pytest.raises(UsageError, match="your activation or dropout"):
        loaded(model, "mobilenet_v3_small", tmp_path)


def test_a_cifar_stem_loads_at_its_own_size(tmp_path):
    model, x = torchvision.models.resnet18(num_classes=10), batch(1, side=32) / 255
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    classifier = loaded(model, "resnet18", tmp_path)
    assert classifier.preprocessing.crop == (32, 32) and torch.equal(classifier.module.module(x), model(x))
    assert "CIFAR" in classifier.assumptions[0] and "resize, crop, mean, std" in classifier.assumptions[1]


def test_a_deeper_head_is_never_guessed_and_the_printed_card_works(inputs, tmp_path, out):
    model, x = torchvision.models.resnet18().eval(), batch(1, side=64) / 255
    model.fc = nn.Sequential(nn.Linear(512, 8), nn.Tanh(), nn.Linear(8, 3))
    torch.save(model.state_dict(), tmp_path / "w.pt")
    said = deepfool("attack", inputs, "-o", out, "--weights", tmp_path / "w.pt", code=2).stderr
    _, code, card = re.split(r"^# model\.\w+$", said, flags=re.M)
    (tmp_path / "model.py").write_text(code.replace("...", "nn.Tanh()"))
    (tmp_path / "model.toml").write_text(card)
    assert torch.equal(load_model(tmp_path / "model.toml").module.module(x), model(x))


def test_a_card_passes_arguments(tmp_path):
    (tmp_path / "c.toml").write_text('architecture = "support:tiny"\narguments = { classes = 9 }\nresize = 16')
    assert len(load_model(tmp_path / "c.toml").class_names) == 9


@pytest.mark.parametrize("name", ["m.pt", "m.pt2"])
def test_a_saved_model_runs_by_its_file_and_only_from_the_command_line(name, inputs, tmp_path, out):
    if name == "m.pt":
        torch.jit._script.script(tiny()).save(tmp_path / name)
        with pytest.raises(UsageError, match="not a state dict"):  # weights never run code
            load_model("resnet18", weights=tmp_path / name)
    else:
        torch.export.save(torch.export.export(tiny(), (batch(1) / 255,)), tmp_path / name)
    options = ("--resize", "16x16", "--mean", "0.5", "--std", "0.2,0.3,0.4")
    deepfool("attack", inputs, "-o", out, "-m", tmp_path / name, *options)
    steps = [transforms.Resize((16, 16)), transforms.ToTensor(), transforms.Normalize(0.5, (0.2, 0.3, 0.4))]
    for row in rows(out):
        assert tiny()(transforms.Compose(steps)(Image.open(out / row["output"]))[None]).argmax() == int(
            row["adv_class"]
        )
    assert "add --model" in deepfool("verify", out, code=2).stderr
    assert "4 of 4 fooled rows hold" in deepfool("verify", out, "-m", tmp_path / name).stderr


@pytest.mark.parametrize(
    ("name", "advice"), [("m.onnx", "onnx2torch"), ("m.keras", "KERAS_BACKEND"), ("w.pt", "--weights")]
)
def test_another_kind_of_file_says_what_to_do(name, advice, tmp_path):
    torch.save(tiny().state_dict(), tmp_path / name)
    with pytest.raises(UsageError, match=advice):
        load_model(tmp_path / name)


PREPROCESS = """
import cv2, numpy as np, torch

def tensor(pixels):
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1).float()

def squeezed_bgr(image):
    mean = torch.tensor([104.0, 117, 123]).view(3, 1, 1)
    return (tensor(cv2.resize(np.asarray(image), (16, 16))[..., ::-1]) - mean) / 60

def cropped(image):
    height, width = (round(side * 20 / min(image.size)) for side in image.size[::-1])
    top, left = (height - 16) // 2, (width - 16) // 2
    resized = cv2.resize(np.asarray(image), (width, height), interpolation=cv2.INTER_AREA)
    return tensor(resized[top : top + 16, left : left + 16]) / 255

def letterboxed(image):
    from PIL import ImageOps
    return tensor(ImageOps.pad(image, (16, 16))) / 255

def standardised(image):
    values = tensor(cv2.resize(np.asarray(image), (16, 16)))
    return (values - values.mean()) / (values.std() + 1)

def augmented(image):
    return squeezed_bgr(image) + torch.rand(3, 16, 16)
"""


def with_preprocess(name, tmp_path):
    (tmp_path / "serve.py").write_text(PREPROCESS)
    (tmp_path / "c.toml").write_text(f'architecture = "support:tiny"\npreprocess = "serve.py:{name}"')
    return tmp_path / "c.toml"


@pytest.mark.parametrize("name", ["squeezed_bgr", "cropped", "letterboxed", "standardised"])
def test_the_users_own_function_is_the_judge(name, attack, tmp_path, out):
    card = with_preprocess(name, tmp_path)
    function = runpy.run_path(tmp_path / "serve.py")[name]
    found = attack(write_pictures(tmp_path / "in", [f"{n}.png" for n in range(12)], size=(53, 37)), model=card)
    for row in found:
        before, after = (
            tiny()(function(Image.open(path))[None]).argmax() for path in (row["input"], out / row["output"])
        )
        assert before == row["clean_class"] != row["adv_class"] == after
    if name == "squeezed_bgr":
        assert "12 of 12" in deepfool("verify", out, "-m", card).stderr
        for options in ({"size": "model"}, {"format": "npy"}):
            attack(tmp_path / "in", model=card, overwrite=True, **options)
            assert "12 of 12" in deepfool("verify", out, "-m", card).stderr


def test_a_random_preprocess_is_refused(tmp_path):
    with pytest.raises(UsageError, match="another result each time"):
        load_model(with_preprocess("augmented", tmp_path))


@pytest.mark.parametrize(
    "options", [{}, {"target": 3}, {"format": "npy", "norm": "inf", "refine": 5}, {"method": "paper"}]
)
def test_the_new_class_leads_every_other_by_the_margin(options):
    result = attack(tiny(), batch(20) / 255, margin=1.5, **options)
    top = tiny()(result.images)[result.success].topk(2).values
    assert "not_fooled" not in result.status and (top[:, 0] - top[:, 1]).min() >= 1.5
    assert (top[:, 0] - top[:, 1]).median() < 2


def test_the_transfer_learning_tutorial_needs_no_file_by_hand(tmp_path):
    folder = write_pictures(
        tmp_path / "val", [f"{name}/{n}.jpg" for name in ("bees", "ants") for n in range(6)], (90, 70)
    )
    steps = [transforms.Resize(72), transforms.CenterCrop(64), transforms.ToTensor(), transforms.Normalize(0.4, 0.3)]
    data = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    x, y = torch.stack([image for image, _ in data]), torch.tensor(data.targets)
    model = load_model().module.module.requires_grad_(False)
    model.fc = nn.Identity()
    features, model.fc = model(x), seeded(nn.Linear(512, 2))
    optimizer = torch.optim.SGD(model.fc.parameters(), 0.002)
    for _ in range(15):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.fc(features), y).backward()
        optimizer.step()
    torch.save(model.state_dict(), tmp_path / "best.pt")
    options = "--labels folders --resize 72 --crop 64 --mean 0.4 --std 0.3 --radius l2:0.1 --json"
    (run,) = json.loads(deepfool("evaluate", folder, "--weights", tmp_path / "best.pt", *options.split()).stdout)[
        "runs"
    ]
    assert run["clean_accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean().item())


def test_resize_alone_keeps_the_rest_of_the_preset():
    classifier = load_model("resnet18", resize=(224, 224))
    assert (classifier.preprocessing.resize, classifier.preprocessing.mean) == ((224, 224), (0.485, 0.456, 0.406))
    assert np.all(attack(classifier, picture(0, (90, 50))).success.numpy())
