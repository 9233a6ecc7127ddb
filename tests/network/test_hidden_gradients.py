"""Steps that hide a gradient are seen through, and leave the logits exactly as they are."""

import pytest
import torch
from support import Wrapped, batch, exact_distances, greys, linear, through_numpy, tiny
from torch import nn
from torch.nn import functional

from deepfool_cli import evaluate
from deepfool_cli.api.arguments import as_pictures, plain_classifier
from deepfool_cli.network.passes import Network
from deepfool_cli.network.probe import Probe

pytestmark = pytest.mark.quick


def probe_of(model, x):
    classifier = plain_classifier(model, as_pictures(batch(1), None, True), None, None)
    return Probe.at(Network(classifier, torch.device("cpu"), exact_gradients=False, smooths_pooling=True), 255 * x)


def gradient_of(probe, width):
    return probe.gradient(torch.eye(5)[[0] * len(probe.logits)], torch.full(probe.activations.shape[:2], width))


def accumulated(x):
    total = torch.zeros_like(x)
    with torch.no_grad():
        total += x
    return total


def assigned(x):
    x = x.clone()
    x[x > 0.5] = 1
    x[x <= 0.5] = 0
    return x


def scattered(x):
    values, indices = (flat := x.flatten(1)).topk(384)
    return torch.zeros_like(flat).scatter_(1, indices, values).view_as(x)


BLOCKS = {
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "no_grad": torch.no_grad()(torch.clone),
    "inference mode": lambda x: torch.inference_mode()(torch.clone)(x).clone(),
    "in place under no_grad": accumulated,
    "a wrong straight-through": lambda x: x.detach() + (x - x.detach()).flip(3),
    "a straight-through round NumPy": lambda x: x + (through_numpy(x) - x).detach(),
}
JUMPS = {
    "comparison": lambda x: (x > 0.5).float(),
    "negated": lambda x: (~(x <= 0.5)).to(x),
    "both": lambda x: ((x >= 0.5) & (x < 2)).type_as(x),
    "where": lambda x: torch.where(x < 0.5, 0.0, 1.0),
    "where, as a method": lambda x: x.where(x > 0.5, 0),
    "masked_fill": lambda x: x.masked_fill(x < 0.5, 0),
    "product": lambda x: x * (x > 0.5).float(),
    "assignment": assigned,
    "thermometer": lambda x: (x[..., None] > torch.arange(8) / 8).sum(-1) / 8,
    "cast": lambda x: (x * 7).long() / 7,
    "bits": lambda x: ((x * 255).to(torch.uint8) >> 5 << 5).float() / 255,
    "floor division": lambda x: x // 0.1 / 10,
    "rounding mode": lambda x: torch.div(x, 0.1, rounding_mode="floor") / 10,
    "remainder": lambda x: x - x % 0.1,
    "maximum": lambda x: torch.maximum(x, torch.full_like(x, 0.7)),
    "scattered winners": scattered,
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_member_without_gradients_is_seen_through(name):
    first, second, x = linear(), linear(seed=1), greys(20)
    model = Wrapped(nn.ModuleList([first, second]))
    model.forward = lambda x: 3 * first(BLOCKS[name](x)) + second(x)
    exact = exact_distances(lambda x: 3 * first(x) + second(x), x, 1)
    radius = float(exact.quantile(0.5))
    result = evaluate(model, x, model(x).argmax(1), norm="linf", radius=radius)
    assert result.robust.tolist() == (exact > radius).tolist()


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_that_only_rises_gives_every_value_a_rising_slope(name):
    model, x = Wrapped(linear(), JUMPS[name]), greys(3)
    probe = probe_of(model, x)
    assert torch.equal(probe.logits, model(255 * x / 255))
    assert torch.equal(gradient_of(probe, 0.1).sign().flatten(1), model.model[1].weight[0].sign().expand(3, -1))


SELECTIONS = {
    "pooling": lambda x: functional.max_pool2d(x, 2).repeat(1, 1, 2, 2),
    "padded pooling": lambda x: functional.max_pool2d(x, 3, 1, 1),
    "ragged pooling": lambda x: functional.pad(functional.max_pool2d(x, 3, ceil_mode=True), (0, 10, 0, 10)),
    "max": lambda x: x.max(1, keepdim=True).values.expand_as(x),
    "amin": lambda x: x.amin((1, 2), keepdim=True).expand_as(x),
    "median": lambda x: torch.stack([x, x.flip(2), x.flip(3)]).median(0).values,
    "kthvalue": lambda x: x.kthvalue(2, 1)[0][:, None].expand_as(x),
    "sort": lambda x: x.sort(1)[0][:, 1:2].expand_as(x),
    "topk": lambda x: x.topk(2, 1)[0][:, 1:].expand_as(x),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_shares_its_gradient_with_the_losers_and_keeps_its_sum(name):
    model = Wrapped(linear(), SELECTIONS[name])
    x = (torch.randperm(4 * 768, generator=torch.Generator().manual_seed(0)).view(4, 3, 16, 16) / 3072).requires_grad_()
    (true,), probe = torch.autograd.grad(model(x)[:, 0].sum() / 255, x), probe_of(model, x.detach())
    torch.testing.assert_close(gradient_of(probe, 1e-6), true)
    smoothed = gradient_of(probe, 0.3)
    assert (true == 0).any() and (smoothed != 0).all()
    torch.testing.assert_close(smoothed.sum((1, 2, 3)), true.sum((1, 2, 3)))


@pytest.mark.parametrize(
    "mean", [lambda z: z.softmax(-1).mean(0).log(), lambda z: z.log_softmax(-1).logsumexp(0)], ids=["plain", "in logs"]
)
def test_a_confident_member_has_a_part_in_the_gradient(mean):
    """Each member reads its own channel, and the first is sure of class 0."""
    member, sure = linear(), torch.tensor([[30.0, 0, 0, 0, 0], [0] * 5])[:, None]
    model = Wrapped(member)
    masks = torch.eye(3)[:2, None, :, None, None]
    model.forward = lambda x: mean(torch.stack([member(0.5 + (x - 0.5) * mask) for mask in masks]) + sure)
    probe, rival, leader = probe_of(model, greys(3)), torch.tensor([1, 1, 1]), torch.tensor([0, 0, 0])
    true, smoothed = (
        probe.gap_gradient(rival, leader, widths) for widths in (None, torch.ones(3, probe.activations.shape[1]))
    )
    wanted = (member[1].weight[1] - member[1].weight[0])[:256]
    assert true[:, 0].norm() < 1e-4 * true[:, 1].norm() and smoothed[:, 0].norm() > 0.05 * smoothed[:, 1].norm()
    assert torch.cosine_similarity(smoothed[:, 0].flatten(1), wanted).min() > 0.99


def test_seeing_through_leaves_no_graph_in_the_models_buffers():
    class Observes(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.largest = tiny(), nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.largest.copy_(x.detach().amax())
            return self.model(x.detach())

    model, x = Observes(), greys(4)
    assert not evaluate(model, x, model(x).argmax(1), norm="linf", radius=0.1).robust.any()
    assert not model.largest.requires_grad
