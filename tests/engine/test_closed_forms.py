"""On an affine model, the nearest boundary is known exactly."""

import pytest
import torch
from support import affine, seeded
from torch import nn

from deepfool_cli import attack

pytestmark = pytest.mark.quick


def problem(seed, classes):
    generator = torch.Generator().manual_seed(seed)
    x = 0.4 + 0.2 * torch.rand(12, 3, 8, 8, generator=generator)  # far from 0 and 1, so nothing is clipped
    weight = torch.randn(classes, 192, generator=generator) * (0.5 + torch.rand(classes, 1, generator=generator))
    return x, weight, -weight.sum(1) / 2


def distances(x, weight, bias, dual_norm):
    logits = x.flatten(1) @ weight.T + bias
    clean = logits.argmax(1)
    return ((logits.amax(1, keepdim=True) - logits) / (weight - weight[clean, None]).norm(dual_norm, dim=2)).nan_to_num(
        9e9
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize(("norm", "dual_norm"), [(2, 2), ("inf", 1)])
@pytest.mark.parametrize(("method", "padding"), [("paper", 1e-4), ("fast", 0)])
def test_one_step_gives_the_distance_times_the_overshoot(seed, classes, norm, dual_norm, method, padding):
    x, weight, bias = problem(seed, classes)
    result = attack(affine(weight, bias), x, method=method, norm=norm, format="npy", overshoot=0.05)
    nearest = distances(x, weight, bias, dual_norm).amin(1)
    assert result.iterations.tolist() == [1] * len(x)
    assert (result.l2 if norm == 2 else result.linf).tolist() == pytest.approx(
        (1.05 * (nearest + padding)).tolist(), rel=1e-3, abs=2e-5
    )


def test_one_logit_is_a_binary_classifier():
    x, weight, bias = problem(0, 1)
    result = attack(affine(weight, bias), x, method="paper", format="npy")
    logit = (x.flatten(1) @ weight.T + bias)[:, 0]
    assert result.clean_class.tolist() == (logit > 0).long().tolist()
    assert result.l2.tolist() == pytest.approx((1.02 * (logit.abs() / weight.norm() + 1e-4)).tolist(), rel=1e-3)


@pytest.mark.parametrize("depth", [0, 1, 8])
def test_fast_finds_the_nearest_class_when_it_is_not_the_runner_up(depth):
    weight = torch.zeros(3, 12)
    weight[1, 0], weight[2, 1] = 10, 100  # class 1 trails by 1 at a distance of 0.1, class 2 by 3 at 0.03
    model = affine(weight, torch.tensor([0.0, -6, -53]))
    for _ in range(depth):
        model.insert(1, affine(torch.eye(12), torch.zeros(12)))
    result = attack(model, torch.full((1, 3, 2, 2), 0.5), format="npy")
    assert result.adv_class.tolist() == [2]
    assert result.l2.item() == pytest.approx(0.03 * 1.02, rel=1e-3)
    assert result.gradients.item() == (1 if depth == 8 else 2)


def test_a_shallow_models_last_layer_is_not_taken_as_a_guide():
    x, *_ = problem(1, 7)
    model = seeded(nn.Sequential(nn.Flatten(), nn.Linear(192, 7), nn.Linear(7, 7)))
    model[1].weight.data *= torch.logspace(-1, 1, 7)[:, None]
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    weight, bias = model[2].weight @ model[1].weight, model[2](model[1].bias)
    nearest = distances(x, weight, bias, 2).amin(1)
    assert attack(model, x, format="npy").l2.tolist() == pytest.approx((1.02 * nearest).tolist(), rel=2e-3, abs=1e-4)


def test_candidates_limit_the_rivals():
    x, weight, bias = problem(2, 7)
    model = affine(weight, bias)
    runner_up = model(x).topk(2).indices[:, 1:]
    result = attack(model, x, method="paper", format="npy", candidates=2, overshoot=0.02)
    expected = 1.02 * (distances(x, weight, bias, 2).gather(1, runner_up)[:, 0] + 1e-4)
    assert result.l2.tolist() == pytest.approx(expected.tolist(), rel=1e-3)
    assert attack(model, x, method="paper", candidates="all", format="npy").gradients.tolist() == [6] * len(x)


def test_fgsm_finds_the_least_epsilon():
    x, weight, bias = problem(3, 2)
    least = distances(x, weight, bias, 1).amin(1)
    result = attack(affine(weight, bias), x, method="fgsm", format="npy")
    assert result.linf.tolist() == pytest.approx(least.tolist(), rel=3e-3, abs=2e-6)
    assert (result.l2 / result.linf).tolist() == pytest.approx([192**0.5] * len(x), rel=1e-3)
    assert result.gradients.tolist() == [1] * len(x)


@pytest.mark.parametrize("options", [{"method": "fgsm"}, {"norm": "inf", "overshoot": 0}])
def test_on_the_grid_the_fewest_levels_are_used(options):
    x, weight, bias = problem(4, 2)
    x = (x * 255).round() / 255
    levels = (distances(x, weight, bias, 1).amin(1) * 255).ceil()
    assert (attack(affine(weight, bias), x, **options).linf * 255).round().tolist() == levels.tolist()


def test_one_level_moves_change_no_more_values_than_needed():
    weight = torch.ones(1, 3 * 64 * 64)  # equal gradients: any 101 values will do
    model = affine(weight, torch.tensor([-(weight.numel() * 128 + 100.5) / 255]))
    result = attack(model, torch.full((1, 3, 64, 64), 128, dtype=torch.uint8), norm="inf")
    assert result.success.all()
    assert 101 <= (result.images != 128).sum() <= 1000


def test_refining_the_papers_linf_result_starts_from_its_size():
    x, weight, bias = problem(5, 2)
    result = attack(affine(weight, bias), x, method="paper", norm="inf", format="npy", overshoot=0.5, refine=6)
    assert (result.linf <= 1.2 * distances(x, weight, bias, 1).amin(1) + 1e-4).all()
