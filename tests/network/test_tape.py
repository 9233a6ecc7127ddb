import pytest
import torch
from support import Wrapped, batch, seeded, tiny
from torch import nn
from torch.nn import functional

from deepfool_cli.data.preprocessing import Preprocessing
from deepfool_cli.models.classifier import Classifier
from deepfool_cli.models.logits import Logits
from deepfool_cli.network import layers
from deepfool_cli.network.passes import Network

SMALL = Preprocessing(16, (16, 16), "bilinear", (0, 0, 0), (1, 1, 1))


def network(model):
    return Network(Classifier("net", Logits(model, SMALL), SMALL, ()), torch.device("cpu"), exact_gradients=True)


class Mixed(nn.Module):
    """A residual block, a gate, a concatenation, pooling, and four activations."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        self.third, self.head = nn.Conv2d(12, 6, 3, 2, 1), nn.Linear(96, 5)

    def forward(self, x):
        z = self.first(x)
        y = self.second(z.relu())
        y += z
        y = torch.cat([y * y.mean((2, 3), keepdim=True).sigmoid(), functional.hardswish(z)], 1)
        return self.head(self.third(functional.max_pool2d(y.relu_(), 3, 2, 1)).view(len(x), -1))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("smoothed", [False, True])
def test_the_tape_gives_autograds_logits_and_gradients(count, smoothed):
    model, chance = seeded(Mixed()), torch.Generator().manual_seed(0)
    taped, x = network(model), batch(count, 5).float()
    seed, widths = torch.randn(count, 5, generator=chance), torch.rand(count, 4, generator=chance) if smoothed else None
    assert taped.try_batches() and taped.tape
    found, taped.tape = taped.run(x), None
    expected = taped.run(x)
    torch.testing.assert_close(found.logits, model(x / 255))
    torch.testing.assert_close(found.watched, expected.watched)
    torch.testing.assert_close(found.gradient(seed, widths), expected.gradient(seed, widths), atol=1e-7, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_part_that_a_tape_cannot_see_into_is_not_taken_for_a_constant():
    scripted = torch.jit.trace(lambda x: 0.01 * x.flip(3), torch.zeros(1, 3, 16, 16))
    model, x = Wrapped(tiny(), lambda x: x + scripted(x)), batch(1).float()
    torch.testing.assert_close(network(model).run(x).logits, model(x / 255))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.max().item(),
        lambda x: x * (x > 0.5),
        lambda x, kept=torch.zeros(1, 3, 16, 16): kept.detach().copy_(x),  # noqa: B008
    ],
    ids=["branches", "reads a value", "masks", "writes to its own tensor"],
)
def test_what_a_tape_cannot_replay_is_not_taped(step):
    assert network(Wrapped(tiny())).tape and not network(Wrapped(tiny(), step)).tape


def test_a_tape_that_holds_the_batch_size_is_dropped_for_batches():
    model, x = Wrapped(tiny(), lambda x: x.expand(len(x), -1, -1, -1)), batch(3).float()
    taped = network(model)
    assert taped.tape and taped.try_batches()
    torch.testing.assert_close(taped.run(x).logits, model(x / 255))


def test_a_large_product_matches_torch_both_ways(monkeypatch):
    monkeypatch.setattr(layers, "LARGE_PRODUCT", 0)
    plain, x = seeded(nn.Linear(7, 5)).requires_grad_(False), torch.randn(2, 7, 3).mT.requires_grad_()
    answers = plain(x), layers.Linear(plain, torch.float32)(x)
    torch.testing.assert_close(*answers)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in answers))
