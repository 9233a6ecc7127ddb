"""A failure is laid at the right door: the image's, the model's or the device's."""

import pytest
import torch
from support import TINY_CARD, Wrapped, batch, deepfool, rows, through_numpy, tiny, with_backward

from deepfool_cli import attack
from deepfool_cli.errors import DeepFoolError

pytestmark = pytest.mark.quick


def test_a_model_with_no_gradient_is_told_so_once(inputs, tmp_path, out):
    (tmp_path / "net.py").write_text("from support import *\nnet = lambda: Wrapped(tiny(), through_numpy)")
    (card := tmp_path / "net.toml").write_text(TINY_CARD.replace("support:tiny", "net.py:net"))
    (said,) = deepfool("attack", inputs, "-o", out, "-m", card, code=2).stderr.splitlines()
    assert "NumPy" in said and "detach()" in said and not out.exists()
    said = deepfool("evaluate", inputs, "-o", out, "-m", card, code=1).stderr
    assert said.count("gradient is zero") == 1 and len(rows(out / "l2")) == 4


@pytest.mark.parametrize(("before", "method"), [(through_numpy, "fast"), (torch.no_grad()(torch.clone), "paper")])
def test_the_api_raises_for_a_model_with_no_gradient(before, method):
    with pytest.raises(ValueError, match="no gradient reaches"):
        attack(Wrapped(tiny(), before), batch(2), method=method)


@pytest.mark.parametrize("kind", [RuntimeError, LookupError])
def test_a_failure_in_the_backward_pass_costs_only_its_image(kind):
    def picky(x):
        def backward(gradient):
            if has_a_dark_image:
                raise kind("too dark")
            return gradient

        has_a_dark_image = (x.flatten(1).mean(1) < 0.2).any()
        return with_backward(backward)(x)

    images = batch(5)
    images[2] //= 4
    result = attack(Wrapped(tiny(), picky), images)
    assert result.status == ("fooled", "fooled", "error", "fooled", "fooled") and "backward" in result.messages[2]


def test_a_failure_that_lasts_stops_the_run_and_blames_no_image():
    failed = []

    def device(x):
        if failed or (x.flatten(1).amax(1) == 0).any():
            failed.append(True)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x

    images = batch(5)
    images[2] = 0
    with pytest.raises(DeepFoolError, match=r"stopping.*illegal memory access"):
        attack(Wrapped(tiny(), device), images, batch_size=1)
