"""The attack's resize and crop against torchvision's, on seeded random geometries."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as transforms

from deepfool_cli.data.decode import Picture
from deepfool_cli.data.preprocessing import Preprocessing
from deepfool_cli.engine.spaces.canvas import Canvas

pytestmark = pytest.mark.quick


@pytest.fixture(params=range(25))
def canvas(request):
    chance = random.Random(request.param)
    size = [chance.choice([chance.randint(8, 60), chance.randint(60, 700)]) for _ in range(2)]
    resize = chance.choice([chance.randint(33, 50), (chance.randint(33, 50), chance.randint(33, 50))])
    crop = (chance.randint(20, 40), chance.randint(20, 40))  # sometimes larger than the resize
    pixels = np.random.default_rng(request.param).integers(0, 256, (*size, chance.choice([1, 3])), dtype=np.uint8)
    return Canvas(Picture(pixels), Preprocessing(resize, crop, chance.choice(["bilinear", "bicubic"]), (), ()))


def stock(canvas, image):
    steps = canvas.preprocessing
    resized = transforms.resize(image, steps.resize, InterpolationMode(steps.interpolation))
    return transforms.center_crop(resized, steps.crop)


def test_both_routes_match_torchvision_to_the_pixel(canvas):
    pixels = canvas.picture.pixels
    by_pillow = np.atleast_3d(stock(canvas, Image.fromarray(pixels.squeeze())))
    assert np.array_equal(canvas.preprocessing.view(pixels), by_pillow)
    assert torch.equal(canvas.tensor_view(pixels).byte(), stock(canvas, torch.from_numpy(pixels).permute(2, 0, 1)))


def test_the_perturbation_reaches_the_file_by_the_transposed_resize(canvas):
    pixels = canvas.picture.pixels
    file = torch.from_numpy(pixels).permute(2, 0, 1).double().requires_grad_()
    seen = stock(canvas, file)
    r = 5 * torch.randn(seen.shape, generator=torch.Generator().manual_seed(0))
    (pulled_back,) = torch.autograd.grad(seen, file, r.double())
    area = pixels.shape[0] * pixels.shape[1] / np.prod(canvas.resized)
    expected = (file.detach() + (area * pulled_back).clamp(-9, 9)).clamp(0, 255).permute(1, 2, 0).numpy()

    rendering = canvas.render(r, lambda source, change: (source + change.round().clamp(-9, 9)).clamp(0, 255))
    assert np.abs(rendering.pixels - expected).max() <= 0.501
    assert rendering.l2 == pytest.approx(np.linalg.norm(rendering.pixels.astype(float) - pixels))
