"""The promise, checked as a stranger would: real weights, the saved files, and no product code."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from support import ROOT, deepfool, long, promised_uploads, random_upload, rows
from torchvision import transforms
from torchvision.io import decode_image

pytestmark = pytest.mark.threads


def stock(name):
    model = torchvision.models.get_model(name).eval()
    model.load_state_dict(load_file(hf_hub_download(f"timm/{name}.tv_in1k", "model.safetensors")))
    return model, torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()


@torch.no_grad()
def answer(model, image):
    output = model(image[None])
    return int(getattr(output, "logits", output).argmax())


def assert_promise(out, count, model, transform, tensor_route=True, source_view=lambda image: image):
    found = rows(out)
    assert [row["status"] for row in found] == ["fooled"] * count
    for row in found:
        path, clean = out / row["output"], int(row["clean_class"])
        image, source = Image.open(path).convert("RGB"), source_view(Image.open(row["input"]).convert("RGB"))
        assert answer(model, transform(source)) == clean
        assert answer(model, transform(image)) == int(row["adv_class"]) != clean
        if tensor_route:
            assert answer(model, transform(decode_image(path, mode="RGB"))) != clean
        change = (np.asarray(image, float) - np.asarray(source, float)) / 255
        assert float(row["l2"]) == pytest.approx(np.linalg.norm(change), rel=1e-5)
        assert float(row["linf"]) == pytest.approx(np.abs(change).max(), rel=1e-5)
    return found


@pytest.mark.parametrize("options", ["", *map(long, ("--norm inf --refine 3", "--target 417", "--format jpeg"))])
def test_freely_licensed_photos_hold_by_both_routes(options, out):
    """These ship inside scikit-image, so this runs in any clone."""
    names = ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png", "motorcycle_left.png", "camera.png")
    deepfool("attack", *(Path(skimage.data.data_dir, name) for name in names), "-o", out, *options.split())
    assert_promise(out, len(names), *stock("resnet18"))


def changes(out, row):
    source, file = (np.asarray(Image.open(path).convert("RGB"), float) for path in (row["input"], out / row["output"]))
    return np.abs(file - source)


@pytest.mark.long
def test_a_radius_a_mask_and_an_upload_hold_together(out):
    paths = [Path(skimage.data.data_dir, name) for name in ("chelsea.png", "rocket.jpg")]
    options = "--radius linf:16/255 --mask 100,50,350,250 --survive jpeg:75 --target toaster"
    deepfool("attack", *paths, "-o", out, *options.split())
    model, transform = stock("resnet18")
    for row in assert_promise(out, 2, model, transform):
        sent = promised_uploads(Image.open(out / row["output"]), 75, None)
        assert {answer(model, transform(image)) for image in sent} == {859}
        change = changes(out, row)
        assert change.max() == 16 and change.sum() == change[50:250, 100:350].sum()


def test_photos_survive_the_promised_uploads_and_most_others(photos, out):
    deepfool("attack", *photos[1::16], "-o", out, "--survive", "jpeg:70", "--survive", "scale:0.6")
    (model, transform), rng, fresh = stock("resnet18"), random.Random(0), []
    for row in assert_promise(out, 6, model, transform):
        file, clean = Image.open(out / row["output"]), int(row["clean_class"])
        assert clean not in [answer(model, transform(image)) for image in promised_uploads(file, 70, 0.6)]
        fresh += [answer(model, transform(random_upload(file, 70, 0.6, rng))) != clean for _ in range(15)]
    assert np.mean(fresh) >= 0.9


def test_photos_at_a_radius_are_sure_of_their_target(photos, out):
    deepfool("attack", *photos[1::24], "-o", out, "--radius", "linf:8/255", "--target", "toaster")
    model, transform = stock("resnet18")
    for row in assert_promise(out, 4, model, transform):
        assert model(transform(Image.open(out / row["output"]))[None]).softmax(1)[0, 859] >= 0.99
        assert changes(out, row).max() == 8


def test_photos_are_fooled_inside_a_quarter(photos, out):
    deepfool("attack", *photos[1::8], "-o", out, "--mask", "0,0,0.5,0.5")
    for row in assert_promise(out, 12, *stock("resnet18")):
        height, width, _ = (change := changes(out, row)).shape
        assert change.sum() == change[: round(height / 2), : round(width / 2)].sum()


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_every_photo_holds_by_both_routes(name, data, out):
    deepfool("attack", data / "photos", "-o", out, "-m", f"{name}:IMAGENET1K_V1")
    model, transform = stock(name)
    for row in assert_promise(out, 96, model, transform)[::8]:
        seen = [transform(Image.open(path).convert("RGB")) for path in (row["input"], out / row["output"])]
        x, adversarial = (image * torch.tensor(transform.std).view(3, 1, 1) for image in seen)
        size = float((adversarial - x).norm())
        assert float(row["l2_model"]) == pytest.approx(size, rel=1e-3)
        x += torch.tensor(transform.mean).view(3, 1, 1)
        assert float(row["rho"]) == pytest.approx(size / float(x.norm()), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        "--method paper",
        "--method fgsm",
        "--norm inf --refine 4",
        "--target 417 --refine 4",
        "--format jpeg --quality 75",
        "--format jpeg --method paper --norm inf --batch-size 4",
    ],
)
def test_every_option_holds_by_both_routes(options, photos, out):
    deepfool("attack", *photos[3::16], "-o", out, *options.split())
    found = assert_promise(out, 6, *stock("resnet18"))
    assert "--target" not in options or {row["adv_class"] for row in found} == {"417"}


def test_a_jpeg_coded_like_its_source_holds(photos, tmp_path, out):
    """Small changes then round straight back to the source."""
    for photo in photos[::16]:
        Image.open(photo).save(tmp_path / photo.name, quality=75, subsampling="4:4:4")
    deepfool("attack", tmp_path, "-o", out, "--format", "jpeg", "--quality", "75", "--max-iter", "25")
    assert_promise(out, 6, *stock("resnet18"))


@pytest.mark.parametrize("options", ["", "--refine 5", "--format jpeg"])
def test_a_crop_holds_with_no_resize(options, photos, out):
    deepfool("attack", *photos[5::12], "-o", out, "--size", "model", *options.split())
    model, stock_transform = stock("resnet18")
    crop = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    normalise = transforms.Normalize(stock_transform.mean, stock_transform.std)

    def scale_and_normalise(image):
        return normalise(image / 255 if isinstance(image, torch.Tensor) else transforms.functional.to_tensor(image))

    assert_promise(out, 8, model, scale_and_normalise, source_view=crop)


def test_a_timm_model_holds_by_timms_own_transform(data, out):
    deepfool("attack", data / "photos", "-o", out, "-m", "timm:resnet50.a1_in1k")
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_promise(out, 96, model, transform, tensor_route=False)


@pytest.mark.parametrize(
    ("name", "step", "saved"),
    [("microsoft/resnet-50", 1, False), ("microsoft/resnet-50", 8, True), ("google/vit-base-patch16-224", 6, False)],
)
def test_a_transformers_model_holds_in_its_real_pipeline(name, step, saved, photos, tmp_path, out):
    from transformers import pipeline

    classify = pipeline("image-classification", name, device="cpu")
    classify.save_pretrained(tmp_path / "saved")
    deepfool("attack", *photos[::step], "-o", out, "-m", tmp_path / "saved" if saved else f"hf:{name}")
    assert len(rows(out)) == 96 // step
    for row in rows(out):
        before, after = (classify(str(path))[0]["label"] for path in (row["input"], out / row["output"]))
        assert before == row["clean_name"] != row["adv_name"] == after
    assert not saved or "12 of 12" in deepfool("verify", out).stderr


def test_a_transformers_model_saved_in_half_precision_holds_in_its_pipeline(photos, tmp_path, out):
    from transformers import pipeline

    pipeline("image-classification", "microsoft/resnet-50", dtype=torch.bfloat16).save_pretrained(tmp_path / "saved")
    deepfool("attack", *photos[::12], "-o", out, "-m", tmp_path / "saved")
    classify = pipeline("image-classification", str(tmp_path / "saved"), device="cpu")
    assert classify.model.dtype == torch.bfloat16 and len(rows(out)) == 8
    assert all(classify(str(out / row["output"]))[0]["label"] != row["clean_name"] for row in rows(out))
    assert "8 of 8" in deepfool("verify", out).stderr


OPENCV = """
import cv2, numpy as np, torch

def preprocess(image):
    width, height = (round(side * 256 / min(image.size)) for side in image.size)
    top, left = (height - 224) // 2, (width - 224) // 2
    pixels = cv2.resize(np.asarray(image), (width, height))[top : top + 224, left : left + 224] / 255
    return torch.from_numpy((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(2, 0, 1).float()
"""


def test_every_photo_holds_under_opencvs_resize(data, tmp_path, out):
    (tmp_path / "serve.py").write_text(OPENCV)
    (tmp_path / "card.toml").write_text('architecture = "resnet18"\npreprocess = "serve.py:preprocess"')
    deepfool("attack", data / "photos", "-o", out, "-m", tmp_path / "card.toml")
    assert_promise(
        out, 96, stock("resnet18")[0], runpy.run_path(tmp_path / "serve.py")["preprocess"], tensor_route=False
    )


def test_2000_digits_hold_as_small_grey_files(data, tmp_path, out):
    digits = np.load(data / "mnist/mnist_test.npz")["images"][:2000]
    (tmp_path / "in").mkdir()
    for number, digit in enumerate(digits):
        Image.fromarray(digit).save(tmp_path / f"in/{number:04}.png")
    weights = data / "mnist/lenet.safetensors"
    deepfool("attack", tmp_path / "in", "-o", out, "-m", ROOT / "models/lenet.toml", "--weights", weights)

    state, functional = load_file(weights), torch.nn.functional

    def lenet(x):
        for layer, after in enumerate([lambda x: functional.max_pool2d(x, 2)] * 2 + [torch.relu, torch.clone], 1):
            x = after(functional.conv2d(x, state[f"conv{layer}.weight"], state[f"conv{layer}.bias"]))
        return x

    for row, digit in zip(rows(out), digits, strict=True):
        image = Image.open(out / row["output"])
        assert (image.mode, image.size) == ("L", (28, 28))
        before, after = (answer(lenet, torch.tensor(np.array(x))[None] - state["mean"]) for x in (digit, image))
        assert before == int(row["clean_class"]) != int(row["adv_class"]) == after
