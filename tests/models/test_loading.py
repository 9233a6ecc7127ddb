import argparse
import functools
import hashlib
import http.server
import shlex
import subprocess
import threading
import types

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from support import Wrapped, batch, environment, picture, tiny
from torchvision.transforms.functional import normalize

from deepfool_cli import attack, load_model
from deepfool_cli.errors import UsageError
from deepfool_cli.models import pretrained
from deepfool_cli.models.class_index import ClassIndex


@pytest.fixture(scope="module")
def seven_classes():
    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=7).eval()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def training_checkpoint(state):
    optimizer = {"state": {0: {"exp_avg": torch.ones(2, 2)}}}
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "curve": np.arange(3.0), "epoch": 3}
    return {"model": state, "model_ema": prefixed("module.", state), "optimizer": optimizer, **extras}


PRESET = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
WAYS_TO_SAVE = {
    "bare.pth": lambda state: state,
    "bare.safetensors": lambda state: state,
    "nested.pt": lambda state: {"net": state, "accuracy": torch.tensor(0.9)},
    "any_key.pt": lambda state: {"student": state},
    "training.pth": training_checkpoint,
    "parallel.pth": lambda state: {"model_state_dict": prefixed("module.", state)},
    "compiled.safetensors": lambda state: prefixed("_orig_mod.", state),
    "lightning.ckpt": lambda state: {"state_dict": prefixed("model._orig_mod.", state), "hyper_parameters": {"lr": 1}},
    "no_counters.pth": lambda state: {key: value for key, value in state.items() if "tracked" not in key},
}


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_a_checkpoint_gives_the_same_model_however_it_was_saved(name, seven_classes, tmp_path):
    save = save_file if name.endswith("safetensors") else torch.save
    save(WAYS_TO_SAVE[name](seven_classes.state_dict()), tmp_path / name)
    classifier, x = load_model("resnet18", weights=tmp_path / name), batch(1, side=224) / 255
    assert classifier.class_names == tuple("0123456")
    assert torch.equal(classifier.module(x), seven_classes(normalize(x, PRESET.mean, PRESET.std)))


def test_a_checkpoint_gives_the_result_of_the_model_that_it_was_saved_from(seven_classes, tmp_path):
    torch.save(seven_classes.state_dict(), tmp_path / "w.pth")
    expected = attack(seven_classes, x := batch(1, side=224), mean=PRESET.mean, std=PRESET.std)
    found = attack(load_model("resnet18", weights=tmp_path / "w.pth"), x)
    assert expected.success.all() and torch.equal(found.images, expected.images)


@pytest.mark.parametrize(
    ("architecture", "fault"),
    [("resnet34", r"missing: layer1\.2\.conv1\.weight"), ("resnet50", r"wrong shape: layer1\.0\.conv1\.weight")],
)
def test_the_wrong_architecture_names_the_keys(architecture, fault, seven_classes, tmp_path):
    torch.save(seven_classes.state_dict(), tmp_path / "w.pth")
    with pytest.raises(UsageError, match=fault):
        load_model(architecture, weights=tmp_path / "w.pth")


def test_a_pickled_model_is_refused_with_a_line_that_converts_it(seven_classes, tmp_path):
    torch.save(seven_classes, tmp_path / "whole model.pt")
    with pytest.raises(UsageError, match="would run code") as refusal:
        load_model("resnet18", weights=tmp_path / "whole model.pt")
    subprocess.run(shlex.split(str(refusal.value).partition("with: ")[2]), cwd=tmp_path, env=environment(), check=True)
    assert len(load_model("resnet18", weights=tmp_path / "weights.pth").class_names) == 7


def test_a_checkpoint_never_runs_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": MakesAFile()}, tmp_path / "w.pth")
    with pytest.raises(UsageError):
        load_model("resnet18", weights=tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_densenets_old_keys_load(tmp_path):
    state = torchvision.models.densenet121().state_dict()
    old = {key.replace(".norm1.", ".norm.1.").replace(".conv2.", ".conv.2."): value for key, value in state.items()}
    torch.save(old, tmp_path / "w.pth")
    loaded = load_model("densenet121", weights=tmp_path / "w.pth").module.module.state_dict()
    assert old.keys() != state.keys() and all(torch.equal(loaded[key], state[key]) for key in state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet81", "did you mean resnet18"),
        ("resnet18:IMAGENET1K_V2", "only IMAGENET1K_V1"),
        ("vgg16:IMAGENET1K_FEATURES", "no classifier weights"),
        ("timm:resnet50.a1_in1", "did you mean resnet50.a1_in1k"),
        ("best.pth", "--weights"),
        ("support:tiny", "unknown model"),  # code can only be named in a card
    ],
)
def test_a_bad_name_says_what_would_work(name, message):
    with pytest.raises(UsageError, match=message):
        load_model(name)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A weights entry whose URL is a loopback server, and an empty torch cache."""
    content = b"weights"
    path = tmp_path / f"net-{hashlib.sha256(content).hexdigest()[:8]}.pth"
    path.write_bytes(content)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield types.SimpleNamespace(name="V1", url=f"http://127.0.0.1:{server.server_port}/{path.name}", file=path)
        server.shutdown()


def test_weights_come_from_torchvisions_url_once_and_a_damaged_cache_is_not_trusted(served, tmp_path):
    cached = tmp_path / "cache/hub/checkpoints" / served.file.name
    cached.parent.mkdir(parents=True)
    cached.write_bytes(b"other weights")
    assert pretrained.torchvision_weights("alexnet", served, progress=False) == str(cached)
    served.file.unlink()
    assert pretrained.torchvision_weights("alexnet", served, progress=False) == str(cached)
    assert cached.read_bytes() == b"weights"


def test_a_download_with_the_wrong_hash_is_refused(served):
    served.file.write_bytes(b"other weights")
    with pytest.raises(UsageError, match="cannot get the weights alexnet:V1"):
        pretrained.torchvision_weights("alexnet", served, progress=False)


def test_each_mirror_holds_the_very_file_that_torchvision_names():
    import timm

    mirrored = set()
    for name in torchvision.models.list_models(module=torchvision.models):
        for entry in torchvision.models.get_model_weights(name):
            if repository := pretrained.mirror_of(name, entry.name):
                mirrored.add(name)
                config = timm.get_pretrained_cfg(repository.removeprefix("timm/"))
                assert config.hf_hub_id == repository
                assert config.url == entry.url or (name.startswith("densenet") and not config.url)
    assert {"resnet18", "resnet50", "resnext50_32x4d", "wide_resnet50_2", "densenet121"} <= mirrored


def write_card(folder, text):
    (folder / "card.toml").write_text(text)
    return folder / "card.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('architecture = "resnet18"\nresise = 3', "unknown key 'resise' .did you mean resize"),
        ('architecture = "resnet18"\nstd = [0]', "std must be"),
        ('architecture = "resnet18"\nresize = 100\ncrop = 200', "larger than its resize"),
        ('architecture = "resnet18"\nclasses = ["a"]', "names 1 classes, but the model has 1000"),
        ("resize = 3", "'architecture' is missing"),
        ("architecture = resnet18", "not valid TOML"),
        ('architecture = "support:tiny"', "input size"),
        ('architecture = "support:tiny"\nresize = 40', "fails on an input of 1 x 3 x 40 x 40"),
        ('architecture = "support:absent"\nresize = 16', "has no attribute 'absent'"),
        ('architecture = "torchvision.models:squeezenet1_1"\nresize = 64', "random weights"),
    ],
)
def test_a_faulty_card_names_its_fault(text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load_model(write_card(tmp_path, text))


def test_a_one_channel_torchvision_model_on_small_images(tmp_path):
    model = torchvision.models.resnet18(num_classes=4)
    model.conv1 = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    text = 'architecture = "resnet18"\nweights = "w.pt"\nchannels = 1\nresize = 32\nmean = [0.5]\nstd = [0.2]'
    result = attack(load_model(write_card(tmp_path, text)), picture(0, (32, 32)))
    assert result.success.all() and result.images.shape == (1, 1, 32, 32)


@pytest.mark.parametrize("batch_size", [1, 4, "any"])
def test_an_exported_file_gives_the_same_result(batch_size, tmp_path):
    shapes = ({0: torch.export.Dim("batch")},) if batch_size == "any" else None
    model, example = tiny().append(torch.nn.Softmax(1)), batch(2 if shapes else batch_size) / 255
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=shapes), tmp_path / "m.pt2")
    result = attack(load_model(write_card(tmp_path, 'architecture = "m.pt2"')), batch(7))
    assert result.l2.tolist() == pytest.approx(attack(tiny(), batch(7)).l2.tolist(), rel=1e-2)


@pytest.mark.parametrize(
    ("classes", "ending"),
    [
        (5, lambda z: z.softmax(1)),
        (5, lambda z: z.log_softmax(1)),
        (5, lambda z: (z, z.sum())),
        (5, lambda z: {"features": z[:, :2], "logits": z}),
        (5, lambda z: types.SimpleNamespace(logits=z[:, :, None, None])),
        (5, lambda z: (z / 40).exp() / (z / 40).exp().sum(1, keepdim=True)),
        (1, lambda z: z.squeeze()),
        (1, lambda z: z.sigmoid()[:, 0]),
    ],
)
def test_any_kind_of_output_gives_the_result_of_plain_logits(classes, ending):
    plain, dressed = tiny(classes), tiny(classes)
    for model in (plain, dressed):
        model[-1].weight.data *= 100  # confident enough that probabilities round to 0 and 1
    dressed.register_forward_hook(lambda module, inputs, logits: ending(logits))
    expected, found = attack(plain, batch(6)), attack(dressed, batch(6))
    assert expected.success.all() and found.adv_class.tolist() == expected.adv_class.tolist()
    assert found.l2.tolist() == pytest.approx(expected.l2.tolist(), rel=0.02)


@pytest.mark.parametrize(
    ("ending", "scripted", "sign"),
    [
        (torch.sigmoid, True, 1),
        (lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2, False, 1),
        (lambda z: torch.cat([0 * z, z], 1).softmax(1)[:, 1], False, 1),
        (lambda z: 1 - z.sigmoid(), False, -1),
        (lambda z: z * (z + 3).sigmoid() / 9, False, 1),  # a logit, although it is small and has a sigmoid in it
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_single_score_is_cut_at_a_half_only_if_it_is_a_probability(ending, scripted, sign):
    plain, x = tiny(1), batch(12) / 255
    plain[-1].bias.data -= plain(x).mean().item()
    model = torch.jit._trace.trace(Wrapped(plain, after=ending), x) if scripted else Wrapped(plain, after=ending)
    found, clean = attack(model, x), sign * plain(x)[:, 0] > 0
    assert 0 < clean.sum() < 12 and found.clean_class.tolist() == clean.tolist()
    assert (sign * plain(found.images)[:, 0] > 0).tolist() == (~clean).tolist()


def test_a_class_is_found_by_name_index_or_wordnet_id():
    find = load_model().classes.find
    assert [find(text) for text in ("Great_White-shark ", "2", "002", "2.0", "n01484850")] == [2] * 5
    for text, fault in (("cardigan", "several classes .264 Cardigan, 474"), ("1000", "none"), ("tabbi", "tabby")):
        with pytest.raises(UsageError, match=fault):
            find(text)


def test_numbers_are_only_names_where_classes_are_named_by_other_numbers():
    classes = ClassIndex(["1", "10", "2"])
    assert classes.find("2") == 2 and classes.find("1") == 0
    with pytest.raises(UsageError):
        classes.find("0")
