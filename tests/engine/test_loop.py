import itertools

import pytest
import torch
from support import Wrapped, affine, batch, long, rough, tiny
from torch import nn

from deepfool_cli import attack

pytestmark = pytest.mark.quick

COMBINATIONS = [
    {"method": method, "norm": norm, "format": form, "target": target, "refine": refine}
    for method, norm, form, target, refine in itertools.product(
        ["fast", "paper", "fgsm"], [2, "inf"], ["png", "jpeg", "npy"], [None, 3], [0, 6]
    )
    if not (method == "fgsm" and refine)
]


@pytest.mark.slow
@pytest.mark.parametrize("options", COMBINATIONS, ids=lambda options: "-".join(map(str, options.values())))
def test_every_combination_fools_the_plain_model(options):
    model, x = tiny(), batch(10) / 255
    result = attack(model, x, batch_size=4, **options)
    clean, after = model(x).argmax(1), model(result.images).argmax(1)
    hit = result.success
    assert hit.any()
    if options["method"] != "fgsm" or options["target"] is None:  # one step need not reach a target
        assert hit.tolist() == [answer != options["target"] for answer in clean.tolist()]
    assert (after == result.adv_class)[hit].all() and (after != clean)[hit].all()
    assert options["target"] is None or (after[hit] == 3).all()
    assert result.images.min() >= 0 and result.images.max() <= 1
    assert result.l2[hit].tolist() == pytest.approx((result.images - x).flatten(1).norm(dim=1)[hit].tolist(), rel=1e-3)
    assert torch.allclose(result.images[~hit], x[~hit], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["png", long("jpeg"), "npy"])
@pytest.mark.parametrize("norm", [2, "inf"])
def test_refinement_never_enlarges_and_keeps_to_its_budget(form, norm):
    plain, refined = (attack(tiny(), batch(24, 1), format=form, norm=norm, refine=n, batch_size=1) for n in (0, 12))
    before, after = (result.l2 if norm == 2 else result.linf for result in (plain, refined))
    assert (after <= before).all() and ((after < before) | (refined.l2 < plain.l2)).any()
    assert (refined.gradients <= plain.gradients + 12).all()
    assert refined.iterations.tolist() == plain.iterations.tolist()


def test_refinement_stops_once_it_no_longer_pays():
    assert attack(tiny(), batch(8), refine=300).gradients.max() < 300


def test_on_a_rough_model_the_overshoot_does_not_run_away():
    fast, paper = (attack(rough(), batch(100), method=method, target=2) for method in ("fast", "paper"))
    assert fast.success.all()
    assert fast.l2.mean() <= paper.l2.nanmean() and fast.l2.max() <= 3 * fast.l2.median()


@pytest.mark.slow
def test_batch_size_changes_neither_statuses_nor_sizes():
    alone, *together = (attack(tiny(), batch(40), batch_size=size) for size in (1, 7, 32))
    assert len(set(alone.gradients.tolist())) > 1
    for result in together:
        assert result.status == alone.status
        assert result.l2.tolist() == pytest.approx(alone.l2.tolist(), rel=0.03)


class Watched(nn.Module):
    """The tiny model, recording its batch sizes. Branching on the batch's length makes it untraceable."""

    def __init__(self, memory=100):
        super().__init__()
        self.model, self.memory = tiny(), memory
        self.forwards, self.backwards = [], []

    def __deepcopy__(self, memo):
        raise TypeError("cannot be copied, so it runs as it is")

    def forward(self, x):
        if len(x) > self.memory:
            raise torch.OutOfMemoryError
        logits = self.model(x)
        if logits.requires_grad:
            self.forwards.append(len(x))
            logits.register_hook(lambda gradient: self.backwards.append(len(gradient)))
        return logits


def test_a_finished_images_slot_goes_to_the_next():
    model = Watched()
    result = attack(model, batch(40), batch_size=8, candidates=2)
    rounds = [size for size in model.forwards if size > 4]  # smaller passes are start-up checks and stragglers
    assert rounds.count(8) >= (int(result.iterations.sum()) + 40) // 8 - int(result.iterations.max()) - 1
    assert rounds == sorted(rounds, reverse=True)


def test_a_fooled_image_costs_no_backward_pass():
    model = Watched()
    attack(model, batch(1), batch_size=1, labels=[(int(model(batch(1) / 255).argmax()) + 1) % 5])
    at_start_up = len(model.backwards)
    model.backwards.clear()
    result = attack(model, batch(9), batch_size=1)
    assert len(model.backwards) - at_start_up == result.gradients.sum()


def test_running_out_of_memory_lowers_the_batch_size():
    result = attack(Watched(memory=5), batch(30), batch_size=32)
    assert result.success.all()
    assert result.l2.tolist() == pytest.approx(attack(tiny(), batch(30)).l2.tolist(), rel=0.03)


class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tiny()

    def forward(self, x):
        brightness = x.mean((1, 2, 3))[:, None].detach()
        logits = self.model(x) * (brightness > 0.1) + torch.arange(5) / 10
        return logits.masked_fill(brightness > 0.9, torch.nan)


@pytest.mark.parametrize("method", ["paper", "fgsm"])
def test_nan_logits_and_zero_gradients_spoil_only_their_own_image(method):
    x = batch(4)
    x[1], x[2] = 255, 0
    result = attack(Faulty(), x, method=method)
    assert result.status == ("fooled", "error", "error", "fooled")
    assert "NaN" in result.messages[1] and "gradient is zero" in result.messages[2]
    assert result.l2[1:3].isnan().all() and result.clean_class[1:3].tolist() == [-1, 4]


def test_fast_gets_off_a_flat_region_and_nan_logits_spoil_only_their_own_image():
    x = batch(4)
    x[1], x[2] = 255, 0
    result = attack(Faulty(), x)
    assert result.status == ("fooled", "error", "fooled", "fooled")
    assert Faulty()(result.images / 255)[2].argmax() == result.adv_class[2] != 4


def test_a_model_with_no_gradient_anywhere_is_an_error_after_several_attempts():
    result = attack(affine(torch.zeros(2, 768), torch.tensor([1.0, 0])), batch(2))
    assert result.status == ("error", "error") and "gradient is zero" in result.messages[0]
    assert result.gradients.tolist() == [5, 5]


@pytest.mark.parametrize("options", [{}, {"method": "paper"}, {"norm": "inf", "refine": 3}, {"format": "npy"}])
def test_an_unreachable_boundary_is_not_fooled_after_max_iter(options):
    result = attack(affine(torch.ones(1, 768), torch.tensor([1.0])), batch(2), max_iter=40, **options)
    assert result.status == ("not_fooled", "not_fooled")
    assert result.iterations.tolist() == [40, 40]


def test_a_wrong_label_or_the_target_itself_costs_nothing():
    x = batch(3)
    clean = tiny()(x / 255).argmax(1)
    result = attack(tiny(), x, labels=[int(clean[0]), (int(clean[1]) + 1) % 5, int(clean[2])])
    assert result.status == ("fooled", "misclassified", "fooled")
    assert result.gradients[1] == 0
    assert attack(tiny(), x[:1], target=int(clean[0])).messages == ("already in the target class",)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 1, 7])
@pytest.mark.threads
def test_an_image_that_the_model_raises_on_gets_an_error_and_the_rest_go_on(batch_size):
    def picky(x):
        if (x.flatten(1).amax(1) == 0).any():
            raise LookupError("nothing to see")
        return x

    images = batch(40)
    images[[3, 4, 39]] = 0
    result = attack(Wrapped(tiny(), picky), images, batch_size=batch_size)
    assert result.status == tuple("error" if index in (3, 4, 39) else "fooled" for index in range(40))
    assert result.messages[3] == "the model fails: LookupError: nothing to see"
