import weakref

import numpy as np
import pytest
import torch
from support import Wrapped, batch, greys, picture, tiny
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision.transforms.functional import to_pil_image

from deepfool_cli import attack, evaluate, load_model

pytestmark = pytest.mark.quick

AT = {"norm": "linf", "radius": 0.002}


@pytest.fixture(scope="module")
def case():
    model, x = tiny(), greys(70)
    labels = model(x).argmax(1)
    labels[::7] = (labels[::7] + 1) % 5
    return model, x, labels, evaluate(model, x, labels, **AT)


class Listed(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_the_figure_is_the_models_accuracy_on_the_images_that_come_back(case):
    model, x, labels, result = case
    assert result.clean_accuracy == 6 / 7 and 0 < result.robust_accuracy < 6 / 7
    assert torch.equal(model(result.images).argmax(1) == labels, result.robust)
    assert result.robust.sum() / 70 == pytest.approx(result.robust_accuracy)
    assert result.interval[0] < result.robust_accuracy < result.interval[1]
    assert (result.images - x).abs().max() <= 0.002 and torch.equal(result.images[result.robust], x[result.robust])
    assert (
        str(result).startswith("Clean accuracy is 85.7% on 70 images. Robust accuracy is") and len(repr(result)) < 200
    )


FORMS = {
    "loader": lambda x, y: [DataLoader(TensorDataset(x, y), 16)],
    "loader with workers": lambda x, y: [
        DataLoader(TensorDataset(x, y), 16, num_workers=1, multiprocessing_context="fork")
    ],
    "loader of dicts": lambda x, y: [DataLoader([{"label": b, "image": a} for a, b in zip(x, y, strict=True)], 9)],
    "dataset": lambda x, y: [TensorDataset(x, y)],
    "dataset of pictures": lambda x, y: [
        Listed(zip(map(to_pil_image, (255 * x).round().byte()), y.tolist(), strict=True))
    ],
    "stream": lambda x, y: [Streamed(zip(x, y, strict=True))],
    "generator": lambda x, y: [zip(x.split(32), y.split(32), strict=True)],
    "array": lambda x, y: [(255 * x).round().byte().permute(0, 2, 3, 1).numpy(), y.numpy()],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_gives_the_same_answer(form, case):
    model, x, labels, expected = case
    result = evaluate(model, *FORMS[form](x, labels), **AT)
    assert torch.equal(result.robust, expected.robust) and str(result) == str(expected)
    assert result.images.shape == ((70, 16, 16, 3) if form == "array" else x.shape)


def test_mean_and_std_leave_the_radius_in_pixels(case):
    model, x, labels, expected = case
    result = evaluate(Wrapped(model, lambda z: z / 4 + 0.5), x, labels, mean=[0.5] * 3, std=[0.25] * 3, **AT)
    assert torch.equal(result.robust, expected.robust)


def test_a_loaded_model_gives_crops_of_large_pictures_and_small_ones_in_their_own_size(card):
    model, pictures = load_model(card), [picture(0, (40, 30)), picture(1, (8, 9))]
    result = evaluate(model, pictures, attack(model, pictures).clean_name, norm="L2", radius=3)
    assert [tuple(image.shape) for image in result.images] == [(3, 16, 16), (3, 9, 8)] and not result.robust.any()


@pytest.mark.threads
def test_a_loader_is_read_as_the_work_goes_on_and_no_image_is_kept(monkeypatch):
    from deepfool_cli.engine.spaces.source import Source

    alive, most, make = weakref.WeakValueDictionary(), [], Source.of_input

    def counted(*arguments):
        alive[len(most)] = source = make(*arguments)
        most.append(len(alive))
        return source

    monkeypatch.setattr(Source, "of_input", counted)
    model, parts = tiny(), (greys(20, seed) for seed in range(30))
    result = evaluate(
        model, ((x, model(x).argmax(1)) for x in parts), norm=2, radius=2, keep_images=False, batch_size=16
    )
    assert result.images is None and len(result.robust) == len(most) == 600 and max(most) < 60


@pytest.mark.threads
def test_it_can_follow_each_epoch_and_leaves_the_training_as_it_was():
    def trained(evaluates):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(784, 2)
        )
        x, labels, figures = batch(24) / 255, torch.arange(24) % 2, []
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(3):
            for _ in range(4):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x), labels).backward()
                optimiser.step()
            with torch.no_grad():
                figures += [evaluate(model, x, labels, norm="linf", radius=0.02).robust_accuracy] if evaluates else []
        return model.state_dict(), figures

    (plain, _), (watched, figures) = trained(False), trained(True)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert figures[0] < figures[-1]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([greys(2)], {}, "needs labels"),
        ([greys(2), [0]], {}, "1 labels for 2 images"),
        ([greys(2), [0, 7]], {}, "run from 0 to 4"),
        ([DataLoader(TensorDataset(greys(2) - 0.5, torch.zeros(2)))], {}, "give mean= and std="),
        ([DataLoader(greys(2))], {}, "an image and its label"),
        ([DataLoader(TensorDataset(greys(2), torch.zeros(2))), [0, 0]], {}, "brings its own"),
        ([[(greys(1), [0]), (greys(1, side=8), [0])]], {}, "same size"),
        ([iter([])], {}, "no images"),
        ([np.zeros((0, 3, 16, 16)), []], {}, "no images"),
        ([greys(2), [0, 0]], {"radius": 8}, "8/255"),
        ([greys(2), [0, 0]], {"radius": -1}, "0 or more"),
        ([greys(2), [0, 0]], {"norm": "l1"}, "l2 or linf"),
    ],
)
def test_a_mistake_is_a_value_error_that_says_what_to_do(data, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(tiny(), *data, **AT | options)
