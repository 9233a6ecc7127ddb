import dataclasses
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import Wrapped, batch, environment, picture, rows, tiny
from torch import nn

import deepfool_cli

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("options", [{}, {"size": "model", "refine": 3}, {"format": "jpeg"}])
@pytest.mark.threads
def test_the_api_and_the_command_agree(options, attack, inputs, card, out):
    attack(inputs, batch_size=3, **options)
    images = [Image.open(row["input"]) for row in rows(out)]
    result = deepfool_cli.attack(deepfool_cli.load_model(card), images, batch_size=3, **options)
    for index, row in enumerate(rows(out)):
        assert np.array_equal(result.images[index].permute(1, 2, 0), Image.open(out / row["output"]))
        assert float(row["l2"]) == pytest.approx(result.l2[index].item())
        assert int(row["iterations"]) == result.iterations[index]
        assert result.jpeg_files[index] == ((out / row["output"]).read_bytes() if "format" in options else None)


def global_settings():
    backends = torch.backends
    precisions = (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision)
    cudnn = (backends.cudnn.benchmark, backends.cudnn.deterministic, backends.cudnn.allow_tf32)
    return torch.get_num_threads(), torch.is_grad_enabled(), precisions, cudnn, torch.get_rng_state().tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.threads
def test_the_callers_model_and_settings_are_left_as_found(dtype, context, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Dropout(), tiny()).to(dtype).train()
    model[0].eval().bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)

    def state():
        tensors = [(value.dtype, value.stride(), value.tolist()) for value in model.state_dict().values()]
        gradients = [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()]
        return [layer.training for layer in model.modules()], tensors, gradients, global_settings()

    with context():
        before = state()
        assert deepfool_cli.attack(model, batch(4) / 255, batch_size=1).success.all()
        assert state() == before


def test_a_default_dtype_of_float64_changes_nothing():
    model, images = tiny(), batch(4)
    expected = deepfool_cli.attack(model, images, refine=3)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(deepfool_cli.attack(model, images, refine=3).images, expected.images)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_images_come_back_as_they_were_given(card):
    as_bytes, as_floats = (deepfool_cli.attack(tiny(), x) for x in (batch(2), batch(2) / 255))
    assert as_bytes.images.dtype == torch.uint8 and torch.equal(as_bytes.images / 255, as_floats.images)
    mixed = deepfool_cli.attack(deepfool_cli.load_model(card), [picture(0), picture(1, (25, 35)).convert("P")])
    assert [image.shape for image in mixed.images] == [(3, 30, 40), (3, 35, 25)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        mixed.l2 = None


def test_labels_and_targets_can_be_any_kind_of_integer():
    clean = tiny()(batch(2) / 255).argmax(1)
    for labels in (clean, clean.numpy(), list(clean.numpy())):
        assert deepfool_cli.attack(tiny(), batch(2), labels=labels).success.all()
    assert deepfool_cli.attack(tiny(), batch(1), target=clean[0]).status == ("misclassified",)


def test_a_batch_in_the_models_own_shape_is_not_zoomed(card):
    model = deepfool_cli.load_model(card)
    result = deepfool_cli.attack(model, batch(3), format="jpeg")
    assert model.module(result.images / 255).argmax(1).tolist() == result.adv_class.tolist()
    assert Image.open(io.BytesIO(result.jpeg_files[0])).size == (16, 16)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (batch(2) / 64 - 2, {}, "If they are normalised"),
        (batch(2) * torch.nan, {}, r"must lie in \[0, 1\]"),
        (batch(2).long(), {}, "uint8 or floating point"),
        (batch(2)[0], {}, r"shape \[N, C, H, W\]"),
        (["cat.jpg"], {}, "Pillow images"),
        ([picture(0), picture(1, (9, 9))], {}, "same size"),
        ([], {}, "no images"),
        (batch(2), {"labels": [1]}, "1 labels for 2 images"),
        (batch(2), {"target": 5}, "from 0 to 4"),
        (batch(2), {"norm": 1}, "norm must be one of"),
    ],
)
def test_bad_input_is_a_value_error_that_says_what_to_do(images, options, message):
    with pytest.raises(ValueError, match=message):
        deepfool_cli.attack(tiny(), images, **options)


@pytest.mark.parametrize(
    "dress",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.jit._freeze.freeze(torch.jit._script.script(model)),
        lambda model: torch.export.export(model, (batch(2) / 255,)),
        lambda model: torch.export.export(model, (batch(2) / 255,)).module(),
        lambda model: lambda x: model(x),
    ],
    ids=["compiled", "frozen", "exported", "exported module", "function"],
)
@pytest.mark.threads
def test_a_model_in_another_form_is_fooled(dress):
    result = deepfool_cli.attack(dress(tiny()), batch(5))
    assert result.success.all() and tiny()(result.images / 255).argmax(1).tolist() == result.adv_class.tolist()


def test_float_labels_are_whole_numbers_or_refused():
    clean = tiny()(batch(2) / 255).argmax(1).float()
    assert deepfool_cli.attack(tiny(), batch(2), labels=clean).success.all()
    for labels in (clean + 0.5, torch.eye(5)[:2]):
        with pytest.raises(ValueError, match="whole number"):
            deepfool_cli.attack(tiny(), batch(2), labels=labels)


PRECISION = """
import contextlib
from deepfool_cli.network import devices
from support import *
from deepfool_cli import attack

attack(tiny(), batch(1))
torch.backends.fp32_precision = "ieee"
assert torch.backends.cudnn.conv.fp32_precision == "ieee"
torch.backends.fp32_precision = "none"

def with_flags(x):
    with torch.backends.cudnn.flags(enabled=False):
        return x

assert attack(Wrapped(tiny(), with_flags), batch(1)).success

devices.as_current = lambda device: contextlib.nullcontext()  # a GPU's settings need no GPU
with devices.true_float32(torch.device("cuda"), tiny()):
    with_flags(None)
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
assert torch.backends.cudnn.allow_tf32
"""


@pytest.mark.slow
def test_torchs_precision_still_follows_its_global_setting_and_a_model_may_use_cudnn_flags():
    subprocess.run([sys.executable, "-c", PRECISION], env=environment(), check=True)  # other tests leave traces


def test_running_out_of_memory_on_a_cpu_halves_the_batch():
    def hungry(x):
        torch.empty(1 << 60 if len(x) > 4 else 0, dtype=torch.uint8)
        return x

    assert deepfool_cli.attack(Wrapped(tiny(), hungry), batch(20), batch_size=16).success.all()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_an_array_comes_back_in_its_own_layout(order):
    found = deepfool_cli.attack(tiny(), batch(4).permute(order).numpy())
    assert np.array_equal(found.images, deepfool_cli.attack(tiny(), batch(4)).images.permute(order))


def test_each_image_can_have_its_own_target():
    targets = (tiny()(batch(9) / 255).argmax(1) + 1 + torch.arange(9) % 4) % 5
    assert tiny()(deepfool_cli.attack(tiny(), batch(9), target=targets).images / 255).argmax(1).equal(targets)


def test_the_result_has_every_column_that_is_not_about_files(attack, inputs, card):
    (row,) = attack(inputs / "four.png")
    result = deepfool_cli.attack(deepfool_cli.load_model(card), Image.open(row["input"]))
    for column in row.keys() - {"input", "output", "name", "input_sha256", "message"}:
        (value,) = np.asarray(getattr(result, column)).tolist()
        assert row[column] is None or value == pytest.approx(row[column]), column


def test_a_training_loop_is_not_tuned_for_and_its_weights_are_followed(monkeypatch):
    monkeypatch.setattr("deepfool_cli.network.passes.tune", None)
    model = tiny().train()
    for _ in range(3):
        model[0].weight.data.neg_().add_(0.02)
        result = deepfool_cli.attack(model, batch(32))
        assert model(result.images / 255).argmax(1).equal(result.adv_class)
