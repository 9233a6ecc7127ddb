import os
import random
import time

import pytest
import torch
import torchvision
from support import Wrapped, batch, rough, seeded, tiny
from torch import nn

from deepfool_cli import attack, load_model
from deepfool_cli.data.preprocessing import Preprocessing
from deepfool_cli.models.logits import Logits, made_up_image
from deepfool_cli.network import passes as network
from deepfool_cli.network import tuning as tuner
from deepfool_cli.network.layers import Convolution, PackedConvolution
from deepfool_cli.network.tuning import tune

SMALL = Preprocessing(16, (16, 16), "bilinear", (0, 0, 0), (1, 1, 1))
ONE_OF_EACH_FAMILY = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5
squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32"""
EVERY_ARCHITECTURE = torchvision.models.list_models(module=torchvision.models)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", [Convolution, PackedConvolution])
@pytest.mark.threads
def test_a_tuned_convolution_matches_torch_both_ways(kind, seed):
    rng = random.Random(seed)
    groups = rng.choice([1, 1, 3])
    kernel, padding = [rng.randint(1, 5) for _ in "hw"], [rng.randint(0, 3) for _ in "hw"]
    padding = padding if seed % 2 else [side // 2 for side in kernel]  # often keeps the size, which has its own path
    stride, dilation = rng.choice([1, 1, 2, 4, (1, 2)]), rng.choice([1, 1, 2])
    plain = seeded(nn.Conv2d(rng.choice([3, 6]), 9, kernel, stride, padding, dilation, groups), seed)
    x = torch.randn(2, plain.in_channels, rng.randint(10, 20), rng.randint(10, 20), requires_grad=True)
    expected, found = plain(x), kind(plain.requires_grad_(False), torch.float32)(x)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y, x, direction)[0] for y in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "timm:mobilenetv3_small_100.lamb_in1k", "hf:microsoft/resnet-50"])
def test_real_weights_are_folded_and_the_original_is_untouched(name):
    classifier = load_model(name)
    before = {key: value.clone() for key, value in classifier.module.state_dict().items()}
    tuning = tune(classifier.module, made_up_image(classifier.preprocessing), half=False)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in tuning.module.modules())
    assert all(torch.equal(value, before[key]) for key, value in classifier.module.state_dict().items())


def test_half_precision_gradients_leave_the_verdicts_exact(monkeypatch, caplog):
    """The path that a GPU takes: bfloat16 backward passes through torch's own kernels."""
    model = rough()
    exact = attack(model, batch(21))
    monkeypatch.setattr("deepfool_cli.api.preparation.UNTUNED_VALUES", 0)
    monkeypatch.setattr(network, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(tuner, "memory", lambda: 0)
    with caplog.at_level("DEBUG", "deepfool_cli"):
        half = attack(model, batch(21))
    assert "on cpu: tuned, with bfloat16 gradients" in caplog.text
    assert model(half.images / 255).argmax(1).tolist() == half.adv_class.tolist()
    assert half.success.all() and (half.l2 / exact.l2).median().item() == pytest.approx(1, rel=0.03)


def test_weights_are_not_packed_when_memory_is_short(monkeypatch):
    def layer_kinds():
        return {type(layer) for layer in tune(Logits(tiny(), SMALL), made_up_image(SMALL), half=False).module.modules()}

    assert PackedConvolution in layer_kinds()
    monkeypatch.setattr(tuner, "memory", lambda: 100_000)
    assert Convolution in layer_kinds() and PackedConvolution not in layer_kinds()


class ReadsBothSidesOfTheNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.conv(x)
        return (self.norm(x) + x).mean((2, 3))


def test_a_norm_is_not_folded_into_an_output_that_others_read():
    tuning = tune(Logits(seeded(ReadsBothSidesOfTheNorm()), SMALL), made_up_image(SMALL), half=False)
    assert tuning.description.startswith("tuned") and tuning.logit_error < 1e-5


class ReadsItsLayersWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x)).mean((2, 3)) + self.conv.bias


def test_a_copy_that_disagrees_is_not_used():
    tuning = tune(Logits(seeded(ReadsItsLayersWeights()), SMALL), made_up_image(SMALL), half=False)
    assert tuning.description == "copied" and tuning.logit_error < 1e-5


def test_without_onednn_a_model_is_folded_but_keeps_torchs_layers(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    kinds = set(map(type, tune(Logits(rough(), SMALL), made_up_image(SMALL), half=False).module.modules()))
    assert nn.Conv2d in kinds and nn.BatchNorm2d not in kinds


class KeepsState(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tiny()

    def forward(self, x):
        self.x = x
        time.sleep(0.001)
        return self.model(self.x)


@pytest.mark.threads
def test_workers_do_not_share_what_a_model_keeps_on_itself(monkeypatch):
    monkeypatch.setattr("deepfool_cli.api.preparation.UNTUNED_VALUES", 0)
    result = attack(KeepsState(), batch(12), batch_size=1)
    assert tiny()(result.images / 255).argmax(1).equal(result.adv_class)


@pytest.mark.parametrize("fixed_batch", [None, 4])
@pytest.mark.parametrize(
    "scale",
    [
        nn.BatchNorm2d(3, affine=False, track_running_stats=False),
        lambda x: x / x.max(),
        lambda x: x - x.min(),
        lambda x: x - x.mean(),
        lambda x: (x - x.min()) / (x.max() - x.min()),
    ],
)
@pytest.mark.threads
def test_a_model_that_mixes_its_batch_gets_one_image_at_a_time(scale, fixed_batch):
    model = Wrapped(tiny(), scale)
    images = torch.cat([batch(1, seed) // (1 + seed % 3) + 20 * (seed % 3) for seed in range(12)])
    given = torch.export.export(model.eval(), (batch(fixed_batch) / 255,)) if fixed_batch else model
    result = attack(given, images, batch_size=6)
    for pictures, classes in ((images, result.clean_class), (result.images, result.adv_class)):
        assert [int(model(image[None] / 255).argmax()) for image in pictures] == classes.tolist()


def with_made_up_weights(name, normalised):
    """Random weights barely react to their input, so the norms are fitted to it and a boundary is put near it."""
    options = {"googlenet": {"transform_input": True, "init_weights": False}, "vit_h_14": {"image_size": 518}}
    options["inception_v3"] = options["googlenet"]
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, num_classes=2, **options.get(name, {})).eval()
    layers = list(model.modules())
    for layer in layers:
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1
    head = seeded([layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)][-1])
    model.requires_grad_(False)(normalised)
    for layer in layers:
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().running_var += 0.01 * layer.running_var.mean()

    if name.startswith("squeezenet"):
        head.bias += 100  # its logits pass through a ReLU
    x, weight = normalised.clone().requires_grad_(), head.weight.requires_grad_()
    lead = model(x)[0].diff()[0]
    by_input, by_weight = torch.autograd.grad(lead, (x, weight))
    weight.data -= (lead.item() + min(0.1, 0.1 * by_input.norm())) * by_weight / by_weight.square().sum()
    return model


@pytest.mark.long
@pytest.mark.parametrize(
    "name", EVERY_ARCHITECTURE if os.environ.get("DEEPFOOL_TEST_ALL") else ONE_OF_EACH_FAMILY.split()
)
def test_each_architecture_is_fooled_with_its_own_preset(name, tmp_path):
    preset = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    normalise = torchvision.transforms.Normalize(preset.mean, preset.std)
    x = batch(1, side=preset.crop_size[0]) / 255
    stock = with_made_up_weights(name, normalise(x))
    torch.save(stock.state_dict(), tmp_path / "weights.pth")
    classifier = load_model(name, weights=tmp_path / "weights.pth")
    (tmp_path / "weights.pth").unlink()

    steps = classifier.preprocessing
    assert (steps.resize, steps.interpolation) == (preset.resize_size[0], preset.interpolation.value)
    with torch.no_grad():
        torch.testing.assert_close(classifier.module(x), stock(normalise(x)), atol=1e-4, rtol=1e-4)
    result = attack(classifier, x)
    assert result.status == ("fooled",)
    assert (result.clean_class, stock(normalise(result.images)).argmax()) == (0, 1)
