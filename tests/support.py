"""Small models, made-up pictures, and ways to run the real command."""

import csv
import io
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn

ROOT = Path(__file__).parent.parent
DEEPFOOL = [sys.executable, "-m", "deepfool_cli"]
TINY_CARD = """
architecture = "support:tiny"
classes = ["ant", "bee", "cat", "dog", "eel"]
resize = 20
crop = 16
mean = [0.5, 0.4, 0.3]
std = [0.2, 0.25, 0.3]
"""


def long(case):
    """A test's parameter that is left to `make test-long`."""
    import pytest  # not at the top, since the cards' processes import this file too

    return pytest.param(case, marks=pytest.mark.long)


def seeded(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        scale = (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.1
        weight.data = torch.randn(weight.shape, generator=generator) * scale
    return module.eval()


def tiny(classes=5):
    """A small nonlinear classifier of 16 x 16 RGB images."""
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1), nn.ReLU()]
    return seeded(nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, classes)))


def rough():
    """A deep random classifier of 16 x 16 RGB images, whose gradient changes quickly from place to place."""
    layers = [layer for _ in range(7) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())]
    model = seeded(nn.Sequential(nn.Conv2d(3, 8, 3, 2), *layers, nn.Flatten(), nn.Linear(392, 5)))
    for norm in layers[1::3]:
        norm.weight.data += 1
    return model


class Wrapped(nn.Module):
    """A model between two functions."""

    def __init__(self, model, before=torch.clone, after=torch.clone):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def with_backward(change):
    """The identity, with a gradient of its own."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient)

    return Function.apply


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy().copy())


def linear(classes=5, seed=0, side=16):
    """An affine model whose boundaries pass near mid-grey."""
    weight = torch.randn(classes, 3 * side * side, generator=torch.Generator().manual_seed(seed))
    return affine(weight, -weight.sum(1) / 2)


def greys(count, seed=0, side=16):
    """Floats on the 8-bit grid, far from 0 and 1, so that nothing is clipped."""
    return (96 + batch(count, seed, side) // 4) / 255


def exact_distances(model, x, dual):
    """For an affine model."""
    weight = torch.autograd.functional.jacobian(lambda image: model(image[None])[0], x[0]).flatten(1)
    logits = model(x).detach()
    slopes = torch.cdist(weight[logits.argmax(1)].double(), weight.double(), dual, "donot_use_mm_for_euclid_dist")
    return ((logits.amax(1, keepdim=True) - logits) / slopes).nan_to_num(9).amin(1)


def pgd_breaks(model, x, labels, norm, radius, steps=40):
    """Foolbox's PGD, with a random start."""
    import foolbox

    attack = {"l2": foolbox.attacks.L2PGD, "linf": foolbox.attacks.LinfPGD}[norm](rel_stepsize=2.5 / steps, steps=steps)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return attack(foolbox.PyTorchModel(model.eval(), (0, 1), "cpu"), x, labels, epsilons=radius)[2]


def digits(data, count=None):
    arrays = np.load(data / "mnist/mnist_test.npz")
    return torch.from_numpy(arrays["images"][:count, None]) / 255, torch.from_numpy(arrays["labels"][:count]).long()


def affine(weight, bias):
    layer = nn.Linear(weight.shape[1], len(weight))
    layer.weight.data, layer.bias.data = weight, bias
    return nn.Sequential(nn.Flatten(), layer).eval()


def batch(count, seed=0, side=16):
    return torch.randint(0, 256, (count, 3, side, side), generator=torch.Generator().manual_seed(seed)).byte()


def picture(seed, size=(40, 30)):
    chance = np.random.default_rng(seed)
    return Image.fromarray(chance.integers(0, 256, (6, 6, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_pictures(folder, names, size=(40, 30)):
    for seed, name in enumerate(names):
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(seed, size).save(path, Image.registered_extensions().get(path.suffix.lower(), "PNG"))
    return Path(folder)


def uploaded(image, quality=None, factor=1, kind=Image.BILINEAR):
    image = image.resize((round(image.width * factor), round(image.height * factor)), kind)
    image.save(file := io.BytesIO(), "JPEG" if quality else "BMP", quality=quality)
    return Image.open(file)


def promised_uploads(image, quality, factor):
    """As docs/tasks.md lists them."""
    qualities = [quality + (95 - quality) * fifth // 5 for fifth in range(6)] if quality else []
    factors = [factor + (1 - factor) * quarter / 4 for quarter in (0, 0, 0, 1, 2, 3)] if factor else []
    shrinks = list(zip(factors, [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS] * 2, strict=False))
    both = [uploaded(image, each, *shrink) for each, shrink in zip(qualities, shrinks, strict=False)]
    alone = [uploaded(image, each) for each in qualities] + [uploaded(image, None, *shrink) for shrink in shrinks]
    return both + alone[::2] if both else alone


def random_upload(image, quality, factor, rng):
    shrunk = rng.uniform(factor, 1) if factor and (not quality or rng.random() < 0.5) else 1
    kind = rng.choice([Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
    return uploaded(image, quality and rng.randint(quality, 95), shrunk, kind)


def environment(**extra):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DEEPFOOL_")}
    return kept | {"PYTHONPATH": str(ROOT / "tests"), "PATH": f"{Path(sys.executable).parent}:{kept['PATH']}"} | extra


def deepfool(*arguments, code=0, input=None, text=True, cwd=".", env=None):
    """The command in this process, which spares the import of torch. Its standard streams are real files."""
    from deepfool_cli import cli

    input = input.encode() if isinstance(input, str) else input or b""
    with _standard_streams(input) as (stdout, stderr), _restoring_the_log(), warnings.catch_warnings():
        with chdir(cwd), patch.dict(os.environ, env or environment(), clear=True):
            returned = cli.run(list(map(str, arguments)))
        sys.stdout.flush()
        sys.stderr.flush()
        said = [os.pread(file.fileno(), 1 << 26, 0) for file in (stdout, stderr)]
    done = subprocess.CompletedProcess(arguments, returned, *(part.decode() if text else part for part in said))
    assert done.returncode == code, done.stderr
    return done


@contextmanager
def _standard_streams(input):
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
        os.pwrite(files[0].fileno(), input, 0)
        for descriptor, (name, file) in enumerate(zip(("stdin", "stdout", "stderr"), files, strict=True)):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
            stream = stack.enter_context(open(descriptor, "w" if descriptor else "r", closefd=False))
            stack.enter_context(patch.object(sys, name, stream))
        yield files[1:]


@contextmanager
def _restoring_the_log():
    log = logging.getLogger("deepfool_cli")
    with patch.multiple(log, handlers=[], propagate=True):
        try:
            yield
        finally:
            log.setLevel(logging.NOTSET)


def process(*arguments, code=0, **options):
    """The command in a process of its own."""
    options = {"env": environment(), "text": True, "capture_output": True, "timeout": 900} | options
    done = subprocess.run([*DEEPFOOL, *map(str, arguments)], **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in str(done.stderr)
    return done


def srun(rank, tasks, *arguments, code=0, command=DEEPFOOL):
    """As Slurm starts a task: its variables name the very process."""
    variables = environment(SLURM_PROCID=str(rank), SLURM_STEP_NUM_TASKS=str(tasks), SLURM_LOCALID=str(rank))
    command = ["bash", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "srun", *command, *map(str, arguments)]
    done = subprocess.run(command, env=variables, input="", text=True, capture_output=True, timeout=300)
    assert done.returncode == code, done.stderr
    return done


def start(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*DEEPFOOL, *map(str, arguments)], **{"env": environment(), "text": True} | pipes | options)


def rows(folder):
    with open(Path(folder, "results.csv"), encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def files(folder):
    """Every file but the tool's own locks and ledger."""
    found = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {str(path) for path in found if not path.match(".deepfool-*") or path.suffix not in (".lock", ".jsonl")}


def assert_complete(folder, inputs):
    """One row an input, in order; every image whole; nothing else in the folder."""
    found = rows(folder)
    assert [row["input"] for row in found] == [str(path) for path in inputs]
    outputs = [row["output"] for row in found if row["status"] == "fooled"]
    assert files(folder) == {"results.csv", "run.json", *outputs}
    assert len(set(outputs)) == len(outputs)
    for output in outputs:
        with Image.open(Path(folder, output)) as image:
            image.load()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def piped(text):
    """The path of a real pipe that holds this."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reading}"
