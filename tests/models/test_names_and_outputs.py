"""Class files, checkpoints and model outputs, in the forms that people really have."""

import collections
import datetime
import json
import socket
import types

import numpy as np
import pytest
import timm
import torch
from support import Wrapped, batch, picture, tiny

from deepfool_cli import attack, load_model
from deepfool_cli.errors import UsageError
from deepfool_cli.models import pretrained
from deepfool_cli.models.load import _merge
from deepfool_cli.models.zoo import _timm_preset

NAMES = ("ant", "bee", "big cat", "dog", "eel")
SHUFFLED = [(index, NAMES[index]) for index in (3, 0, 4, 1, 2)]
CLASS_FILES = [
    "\n".join(f"{index}: {name}" for index, name in SHUFFLED),
    "id,name\n" + "\n".join(f"{index},{name}" for index, name in SHUFFLED),
    "\n".join(f"{name}\t{index}" for index, name in SHUFFLED),
    "\n".join(f"n0144076{index} {name}, Tinca tinca" for index, name in enumerate(NAMES)),
    "\r\n".join(f'"{name}";;' for name in NAMES),
    "id;group;Name\n" + "\n".join(f"{index};animal;{name}" for index, name in SHUFFLED),
    ", ".join(NAMES),
    json.dumps(NAMES),
    json.dumps({index: [f"n0144076{index}", name] for index, name in SHUFFLED}),
    json.dumps({name: index for index, name in SHUFFLED}),
    repr(dict(SHUFFLED)),
]


def with_classes(text, card, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    return load_model(card, classes=tmp_path / "classes.txt")


@pytest.mark.parametrize("text", CLASS_FILES)
def test_a_class_file_is_read_as_meant(text, card, tmp_path):
    classifier = with_classes(text, card, tmp_path)
    assert classifier.class_names == NAMES and classifier.classes.find("3") == 3
    assert "n0144" not in text or classifier.classes.find("n01440762") == 2


def test_numbers_in_a_class_file_mean_what_they_say(card, tmp_path):
    from_one = "\n".join(f"{index + 1} {name}" for index, name in SHUFFLED)
    assert with_classes(from_one, card, tmp_path).classes.find("1") == 0
    signs = tuple(f"{speed} km/h" for speed in (20, 30, 50, 60, 70))
    assert with_classes("\n".join(signs), card, tmp_path).class_names == signs
    with pytest.raises(UsageError, match="skip or repeat at 2"):
        with_classes("0 a\n1 b\n3 c\n4 d\n5 e", card, tmp_path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "names",
    [{"classes": np.array(NAMES)}, {"classes": np.array(NAMES, object)}, {"class_to_idx": {n: i for i, n in SHUFFLED}}],
)
def test_plain_data_beside_the_weights_loads_and_names_the_classes(names, protocol, tmp_path):
    history = collections.defaultdict(list, loss=[np.float32(0.5)])
    extras = {"random": np.random.get_state(), "history": history, "when": datetime.datetime.now(), "seen": {1}}
    torch.save({"model": tiny().state_dict(), **names, **extras}, tmp_path / "w.pt", pickle_protocol=protocol)
    (tmp_path / "c.toml").write_text('architecture = "support:tiny"\nweights = "w.pt"\nresize = 16')
    classifier = load_model(tmp_path / "c.toml")
    assert classifier.class_names == NAMES and torch.equal(classifier.module(batch(1) / 255), tiny()(batch(1) / 255))


def test_features_before_the_logits_are_never_attacked(tmp_path):
    (tmp_path / "m.py").write_text(
        "from support import *\nnet = lambda: Wrapped(tiny(), after=lambda z: (z.repeat(1, 9).sin(), z))"
    )
    card, text = tmp_path / "c.toml", 'architecture = "m.py:net"\nresize = 16\n'
    card.write_text(text)
    with pytest.raises(UsageError, match=r"45 values at 0, 5 values at 1.*`output`"):
        load_model(card)
    for more in ("output = 1", f"classes = {list(NAMES)}"):
        card.write_text(text + more)
        assert torch.equal(load_model(card).module(batch(2) / 255), tiny()(batch(2) / 255))
    assert attack(Wrapped(tiny(), after=lambda z: (z, z.repeat(1, 9))), batch(2)).adv_class.max() < 5


@pytest.mark.parametrize("line", ["mean = [33.3]", "std = [58.4, 57.1, 57.4]"])
def test_statistics_for_0_to_255_are_refused_with_the_recipe(line, tmp_path):
    (tmp_path / "c.toml").write_text(f'architecture = "support:tiny"\nresize = 16\n{line}')
    with pytest.raises(UsageError, match=r"divide both by 255.*BGR"):
        load_model(tmp_path / "c.toml")


def test_a_timm_model_whose_file_has_older_keys_loads_as_in_timm():
    name, x = "swin_tiny_patch4_window7_224.ms_in1k", batch(1, side=224) / 255
    with torch.no_grad():
        ours = load_model(f"timm:{name}").module.module(x)
        torch.testing.assert_close(ours, timm.create_model(name, pretrained=True).eval()(x))


@pytest.mark.parametrize("size", [(500, 375), (375, 420), (100, 333)])
def test_a_timm_crop_larger_than_its_resize_is_padded_as_in_timm(size):
    config = timm.get_pretrained_cfg(name := "volo_d4_448.sail_in1k")
    options = timm.data.resolve_data_config(pretrained_cfg=config.to_dict())
    theirs = timm.data.create_transform(**options, normalize=False)(picture(0, size))
    ours = _merge(_timm_preset(name, config), {}).view(np.array(picture(0, size)))
    assert np.array_equal(ours, theirs.permute(1, 2, 0))


def test_a_timm_embedding_is_no_classifier():
    with pytest.raises(UsageError, match="no published classifier"):
        load_model("timm:vit_base_patch32_clip_224.openai")


@pytest.mark.parametrize(("offline", "cause"), [(False, "timed out"), (True, "HF_HUB_OFFLINE")])
def test_a_download_neither_hangs_nor_happens_offline(offline, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pretrained, "SILENT_SECONDS", 0.2)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UsageError, match=cause):
        entry = types.SimpleNamespace(name="V1", url=f"http://127.0.0.1:{silent.getsockname()[1]}/net-00.pth")
        pretrained.torchvision_weights("alexnet", entry, progress=False)
