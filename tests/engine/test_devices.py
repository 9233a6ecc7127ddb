"""The GPU's path. The first tests use a real one where there is one; the rest stand in for it."""

import copy
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from support import TINY_CARD, Wrapped, batch, deepfool, environment, greys, linear, picture, rough, tiny
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from deepfool_cli import attack, evaluate, load_model
from deepfool_cli.api.arguments import plain_classifier
from deepfool_cli.data.decode import Picture
from deepfool_cli.engine import loop
from deepfool_cli.engine.judge import Judge
from deepfool_cli.engine.spaces.source import Source
from deepfool_cli.evaluation import plan
from deepfool_cli.models.logits import Logits
from deepfool_cli.models.wrappers import Exported
from deepfool_cli.network import audit, devices
from deepfool_cli.network.passes import Network
from deepfool_cli.settings import Mask, Radius, Settings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


OPTIONS = ["", "--size model --norm inf --refine 5", "--format npy --method paper"]


@needs_gpu
@pytest.mark.parametrize("options", [*OPTIONS, "--survive jpeg:80", "--radius linf:8/255 --mask 0,0,0.8,1"])
def test_what_a_gpu_writes_holds_on_the_cpu(options, inputs, out):
    assert "on cuda" in deepfool("attack", inputs, "-o", out, *options.split()).stderr
    assert "4 of 4" in deepfool("verify", out).stderr


@needs_gpu
def test_verify_brings_back_a_model_that_its_card_put_on_the_gpu(inputs, out, tmp_path):
    (tmp_path / "moved.py").write_text("import support\n\ndef model():\n    return support.tiny().cuda()\n")
    (card := tmp_path / "moved.toml").write_text(TINY_CARD.replace("support:tiny", "moved.py:model"))
    deepfool("attack", inputs, "-o", out, "-m", card)
    assert "4 of 4" in deepfool("verify", out, "-m", card).stderr


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.LSTM(16, 5, batch_first=True)

    def forward(self, x):
        return 30 * self.rows(x.mean(1))[0].mean(1)


@needs_gpu
@pytest.mark.parametrize("make", [rough, Recurrent])
def test_a_gpu_fools_the_cpus_model_and_repeats_itself(make):
    model = make().eval()
    first, second = (attack(model, batch(300), device="cuda") for _ in range(2))
    assert first.success.any() and torch.equal(first.images, second.images)
    assert model(first.images / 255).argmax(1)[first.success].equal(first.adv_class[first.success])


CARD = torch.device("cpu", 1)
WAITS = {"item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__float__"}


class TwoDevices(TorchFunctionMode):
    """Treats "cpu:1" as CUDA treats a card: mixing devices is an error, and reading a value waits for it."""

    waits = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        on_card = [getattr(tensor, "on_card", False) for tensor in tensors]
        if func == torch.Tensor.device.__get__:
            return CARD if on_card[0] else func(*args)
        asked = [
            torch.device(leaf)
            for leaf in leaves
            if isinstance(leaf, torch.device) or str(type(leaf) is str and leaf) == "cpu"
        ]
        if any(on_card):
            assert name != "numpy"
            self.waits += name in WAITS or (name == "__getitem__" and any(t.dtype == torch.bool for t in tensors[1:]))
            takes_any_index = name in ("__getitem__", "__setitem__") and on_card[0]
            at_home = [t for t, there in zip(tensors, on_card, strict=True) if not there and t.ndim]
            assert not [t for t in at_home if not takes_any_index or t.is_floating_point()], name
        result = func(*args, **kwargs)
        there = CARD in asked if asked else any(on_card) and name != "cpu"
        if name in ("to", "cpu") and there != on_card[0]:
            result = result.clone()
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                tensor.on_card = there
        return result


def test_the_stand_in_refuses_to_mix_devices():
    with TwoDevices(), pytest.raises(AssertionError, match="add"):
        torch.ones(2).to(CARD) + torch.ones(2)


@pytest.mark.parametrize(
    "settings",
    [
        Settings(refine=3),
        Settings(size="model", norm="inf", margin=0.1),
        Settings(method="paper", format="jpeg"),
        Settings(method="fgsm", target=2),
        plan([Radius("2", 0.01)])["l2"],
        Settings(survive=("jpeg:80",), mask=Mask("0.0,0.0,0.8,1.0"), max_iter=9),
        Settings(norm="inf", budget=0.4),
    ],
    ids=lambda settings: settings.method,
)
def test_the_loop_never_mixes_devices_and_its_waits_do_not_grow_with_the_batch(settings, card):
    classifier = load_model(card)
    network = Network(classifier, torch.device("cpu"), exact_gradients=False, tuned=False)
    network.device = CARD
    on_card(classifier.module)
    pictures = [Picture(np.array(picture(seed, (40, 30) if seed % 2 else (9, 9)))) for seed in range(24)]
    batches = iter([[Source.of(each, classifier.preprocessing, settings, None) for each in pictures]])
    judge = Judge(network, settings, settings.target, classifier.class_names, map)
    with TwoDevices() as mode:
        rounds = list(loop.deepfool(lambda count: next(batches, None), judge, 24))
    assert sum(map(len, rounds)) == 24
    assert mode.waits / len(rounds) < 16


@pytest.mark.parametrize(
    "words", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory", "GET was unable to find an engine to execute"]
)
def test_each_way_of_running_out_of_memory_is_retried_after_emptying_the_cache(words, monkeypatch):
    emptied, model = [], tiny()

    def hungry(module, inputs):
        if len(inputs[0]) > 4:
            raise RuntimeError(words)

    model.register_forward_pre_hook(hungry)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    assert attack(model, batch(12), batch_size=12).success.all() and emptied


def test_a_driver_that_is_too_old_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old", stacklevel=1))
    assert devices.choose_device(None).type == "cpu" and "The driver is too old" in caplog.text
    with pytest.raises(ValueError, match="The driver is too old"):
        devices.choose_device("cuda")


def test_cuda_means_torchs_current_device(monkeypatch):
    for name, value in {"is_available": True, "current_device": 2, "device_count": 4}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch, "empty", lambda *shape, device: None)
    assert devices.choose_device("cuda") == torch.device("cuda", 2)


@pytest.mark.threads
def test_workers_with_batches_repeat_themselves(card):
    first, second = (attack(load_model(card), batch(200), format="npy") for _ in range(2))
    assert torch.equal(first.images, second.images)


def test_verdicts_stay_float32_when_onednn_is_told_otherwise():
    program = """
import deepfool_cli, support, torch
model, x = deepfool_cli.load_model("resnet18"), support.batch(1, side=224)
found = deepfool_cli.attack(model, x, labels=[0]).clean_prob
assert torch.allclose(found, model.module.double()(x.double() / 255).softmax(1).max().double(), rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], env=environment(DNNL_DEFAULT_FPMATH_MODE="BF16"), check=True)


def on_card(module):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.on_card = True
    return module


def test_a_function_runs_where_its_images_are(monkeypatch):
    monkeypatch.setattr("deepfool_cli.api.preparation.choose_device", torch.device)
    model = on_card(tiny())
    with TwoDevices():
        assert attack(lambda x: model(x), batch(2).to(CARD)).success.all()


def test_a_model_that_autocasts_itself_on_the_gpu_is_refused(monkeypatch):
    class Autocasting(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", enabled=getattr(x, "on_card", False)):
                return super().forward(x)

    def check(model):
        classifier = plain_classifier(model, [Picture(np.zeros((16, 16, 3)))], None, None)
        on_card(classifier.module)
        monkeypatch.setattr(copy, "deepcopy", lambda module, memo: on_cpu)  # the stand-in cannot move a module
        on_cpu = plain_classifier(tiny(), [Picture(np.zeros((16, 16, 3)))], None, None).module
        with TwoDevices():
            audit.refuse_dependence_on_the_device(classifier, CARD)

    check(tiny())
    with pytest.raises(ValueError, match="autocast"):
        check(Autocasting(*tiny()))


def test_the_fingerprint_is_taken_in_true_float32(attack, inputs, monkeypatch):
    fingerprint, precisions = Logits.fingerprint, []

    def watched(*arguments):
        precisions.append(torch.backends.mkldnn.conv.fp32_precision)
        return fingerprint(*arguments)

    monkeypatch.setattr(Logits, "fingerprint", watched)
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        attack(inputs / "four.png")
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
    assert precisions == ["ieee"]


def test_room_for_one_images_graph_is_enough():
    graphs = weakref.WeakSet()

    class Memory:
        def __call__(self, gradient): ...

    def hungry(logits):
        if len(logits) > 1 or (logits.requires_grad and len(graphs) >= 2):
            raise torch.OutOfMemoryError
        if logits.requires_grad:
            graphs.add(held := Memory())
            logits.register_hook(held)
        return logits

    model, x = Wrapped(linear(), after=hungry), greys(3)
    assert evaluate(model, x, linear()(x).argmax(1), norm="l2", radius=5).robust_accuracy == 0


class WithConstants(nn.Module):
    def forward(self, x):
        return x.flatten(1)[:, :3] * torch.tensor([1.0, 2, 3]) + torch.ones(3, device=x.device)


def test_an_exported_model_runs_on_another_device():
    module = Exported(torch.export.export(WithConstants(), (batch(2) / 255,)).module())
    assert module.to("meta")(torch.empty(2, 3, 16, 16, device="meta")).shape == (2, 3)


@needs_gpu
def test_a_call_in_a_training_loop_leaves_the_gpus_memory_as_it_was():
    model, x = rough().cuda().train(), batch(300).cuda()
    attack(model, x)  # cuBLAS keeps its workspace
    torch.empty(1 << 28, device="cuda")
    before = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    for _ in range(3):
        assert attack(lambda images: model.eval()(images), x).success.any()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == before


@needs_gpu
def test_a_real_gpu_runs_an_exported_model_and_refuses_one_that_autocasts():
    class Autocasting(nn.Sequential):
        forward = torch.autocast("cuda")(nn.Sequential.forward)

    assert attack(torch.export.export(WithConstants(), (batch(2) / 255,)), batch(2), device="cuda").success.any()
    with pytest.raises(ValueError, match="autocast"):
        attack(Autocasting(*rough()), batch(2), device="cuda")
