"""A guess about a model is said aloud, and doubt is refused."""

import json
import shutil

import pytest
import torch
from support import TINY_CARD, Wrapped, batch, deepfool, environment, linear, process, rows, seeded, tiny
from torch import nn

from deepfool_cli import attack, load_model
from deepfool_cli.errors import UsageError

SIGMOIDS = {
    "torch's": torch.sigmoid,
    "written out": lambda z: 1 / (1 + torch.exp(-z)),
    "written the other way": lambda z: z.exp() / (1 + z.exp()),
    "by tanh": lambda z: (1 + torch.tanh(z / 2)) / 2,
}


@pytest.mark.parametrize("sigmoid", SIGMOIDS)
def test_a_lone_probability_is_cut_at_a_half_however_it_is_written(sigmoid):
    plain, x = tiny(1), batch(8) / 255
    plain[-1].bias.data -= plain(x).mean().item()
    found, clean = attack(Wrapped(plain, after=SIGMOIDS[sigmoid]), x), plain(x)[:, 0] > 0
    assert 0 < clean.sum() < 8 and found.clean_class.tolist() == clean.tolist()
    assert (plain(found.images)[:, 0] > 0).tolist() == (~clean).tolist()


def test_a_lone_score_that_may_be_either_is_asked_about():
    with pytest.raises(ValueError, match="a probability or a logit"):
        attack(Wrapped(tiny(1), after=lambda z: (1 + torch.erf(z)) / 2), batch(1))


@pytest.mark.parametrize("sigmoid", ["torch's", "written out"])
def test_sigmoids_are_measured_only_while_at_most_one_says_yes(sigmoid):
    def model(x):  # both say yes only to a white image
        mean = x.flatten(1).mean(1, keepdim=True)
        return SIGMOIDS[sigmoid](torch.cat([20 * (mean - 0.7), 5 * (mean - 0.9)], 1))

    grey, white = torch.full((1, 3, 8, 8), 0.66), torch.ones(1, 3, 8, 8)
    assert attack(model, grey).adv_class.tolist() == [1]
    with pytest.raises(ValueError, match="multi-label"):
        attack(model, white)
    with pytest.raises(ValueError, match="multi-label"):
        attack(Wrapped(linear(), after=lambda z: SIGMOIDS[sigmoid](z / 99 + 2)), batch(1))


def saved_transformer(folder, **config):
    import transformers

    sizes = {"hidden_sizes": [8], "depths": [1], "embedding_size": 8}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=3))
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | config))
    return folder


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression"])
def test_a_transformer_for_another_problem_is_refused(problem, tmp_path):
    with pytest.raises(UsageError, match=problem.replace("_", " ")):
        load_model(saved_transformer(tmp_path, problem_type=problem))


def test_a_transformers_classes_may_count_from_one(tmp_path):
    classifier = load_model(saved_transformer(tmp_path, id2label={2: "bee", 1: "ant", 3: "cat"}))
    assert classifier.class_names == ("ant", "bee", "cat") and classifier.classes.find("1") == 0


@pytest.mark.long
def test_a_timm_model_that_was_published_for_jax_loads_as_in_timm():
    import timm

    name, x = "vit_tiny_patch16_224", batch(1, side=224) / 255
    with torch.no_grad():
        theirs = timm.create_model(name, pretrained=True).eval()
        torch.testing.assert_close(load_model(f"timm:{name}").module.module(x), theirs(x))


@pytest.mark.long
def test_a_fetched_transformer_runs_offline(inputs, tmp_path, out):
    card = deepfool("models", "fetch", "hf:microsoft/resnet-50", "--to", tmp_path / "here").stdout.strip()
    moved = (tmp_path / "here").rename(tmp_path / "there") / card.rpartition("/")[2]
    offline = environment(HF_HOME=str(tmp_path / "none"), HF_HUB_OFFLINE="1")
    process("attack", inputs / "four.png", "-o", out, "-m", moved, env=offline)
    assert rows(out)[0]["status"] == "fooled"


def test_the_set_of_weights_is_named_and_can_be_chosen(inputs, card, tmp_path, out):
    plain, averaged = tiny(), seeded(tiny(), 1)
    torch.save({"state_dict": plain.state_dict(), "state_dict_ema": averaged.state_dict()}, path := tmp_path / "w.pt")
    command = ("attack", inputs / "four.png", "-m", card, "-o", out, "--weights")
    for _ in range(2):  # also when the model need not be loaded
        first, second, *_ = deepfool(*command, path).stderr.splitlines()
        assert "w.pt:state_dict (" in first and "not state_dict_ema" in second
    assert "other weights" in deepfool(*command, f"{path}:state_dict_ema", code=2).stderr
    assert "assuming" not in deepfool(*command, f"{path}:state_dict_ema", "--overwrite").stderr
    assert "1 of 1" in deepfool("verify", out, "-m", card).stderr
    moved = shutil.copy(path, tmp_path / "moved.pt")
    assert "1 of 1 fooled rows hold" in deepfool("verify", out, "-m", card, "--weights", moved).stderr
    x = batch(1) / 255
    assert torch.equal(load_model(card, weights=f"{path}:state_dict_ema").module.module(x), averaged(x))
    assert "state_dict, state_dict_ema" in deepfool(*command, f"{path}:ema", code=2).stderr


def test_preprocessing_that_nobody_gave_is_called_assumed(inputs, card, tmp_path, out):
    torch.save(load_model().module.module.state_dict(), tmp_path / "w.pt")
    assert load_model().assumptions == load_model(card).assumptions == ()
    (said,) = load_model(weights=tmp_path / "w.pt", resize=64, crop=64).assumptions
    assert "--mean, --std" in said and "resize" not in said
    (bare := tmp_path / "bare.toml").write_text(TINY_CARD.partition("mean")[0])
    assert "assumed" in deepfool("attack", inputs / "four.png", "-o", out, "-m", bare).stderr.splitlines()[1]


def test_a_card_may_return_a_parallel_model(tmp_path):
    (tmp_path / "net.py").write_text("from support import *\nnet = lambda: nn.DataParallel(tiny())")
    (tmp_path / "net.toml").write_text(TINY_CARD.replace("support:tiny", "net.py:net"))
    assert not any(isinstance(layer, nn.DataParallel) for layer in load_model(tmp_path / "net.toml").module.modules())
