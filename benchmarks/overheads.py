"""What the parts around the model cost: other routes to the same network, data sets, and repeated calls."""

import os
import shutil
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn

import deepfool_cli

from .contest import Contest
from .process import DEEPFOOL, SMALL_MODEL, measure
from .tally import model_passes

OPENCV = """
import cv2, numpy as np, torch
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)

def preprocess(image):
    width, height = (round(side * 256 / min(image.size)) for side in image.size)
    top, left = (height - 224) // 2, (width - 224) // 2
    pixels = cv2.resize(np.asarray(image), (width, height))[top : top + 224, left : left + 224]
    return (torch.from_numpy(pixels).permute(2, 0, 1) / 255 - MEAN) / STD
"""


def routes(arguments: Namespace) -> None:
    """microsoft/resnet-50 has the weights of timm's resnet50.a1_in1k."""
    print()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "serve.py").write_text(OPENCV)
        Path(folder, "opencv.toml").write_text('architecture = "resnet18"\npreprocess = "serve.py:preprocess"')
        for pair in (("resnet18", f"{folder}/opencv.toml"), ("timm:resnet50.a1_in1k", "hf:microsoft/resnet-50")):
            usual, other = (Contest(name, None, arguments.device, arguments.paths).command() for name in pair)
            ratio = usual.per_second / other.per_second
            print(f"{Path(pair[1]).name}: {ratio:.2f}x the time of {pair[0]}; {other.holds:.0%} hold", flush=True)


def training(arguments: Namespace) -> None:
    """The API on one batch of 32 small images after another, with made-up weights that change in between."""
    torch.manual_seed(0)
    resnet = torchvision.models.resnet18(num_classes=10)
    resnet.conv1, resnet.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    layers = (nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten())
    small = [np.asarray(Image.open(path).convert("RGB").resize((32, 32))) for path in (arguments.paths * 32)[:32]]
    x = torch.from_numpy(np.stack(small)).permute(0, 3, 1, 2).to(arguments.device) / 255
    print()
    for name, model in (("CIFAR ResNet-18", resnet), ("two convolutions", nn.Sequential(*layers, nn.Linear(2048, 10)))):
        optimizer, seconds = torch.optim.SGD(model.to(arguments.device).parameters(), 0.02, momentum=0.9), 0.0
        with model_passes() as (_, spent):
            for step in range(14):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), torch.arange(32, device=x.device) % 10).backward()
                optimizer.step()
                if step >= 10:
                    started = time.perf_counter()
                    deepfool_cli.attack(model, x, format="npy")
                    seconds += time.perf_counter() - started
        print(f"{name}: {seconds / 4:.2f} s a call, {seconds / spent.total:.2f}x the time of its passes", flush=True)


def datasets(arguments: Namespace) -> None:
    """Images of 32 x 32 in each form, and a linear model so that all but the model is measured."""
    for count in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "small.py").write_text(SMALL_MODEL.replace("16", "32"))
            Path(folder, "small.toml").write_text('architecture = "small.py:model"\nresize = 32\nmean = 0.5\n')
            _write_each_form(Path(folder, "data"), count)
            shutil.copytree(f"{folder}/data", f"{folder}/copy", copy_function=shutil.copy)
            print(f"\n{count} images: a first run, and a rerun on a copy")
            for name in sorted(os.listdir(f"{folder}/data")):
                options = ("-o", f"{folder}/out/{name}", "-qm", f"{folder}/small.toml")
                runs = (
                    measure(*DEEPFOOL, "attack", f"{folder}/{place}/{name}", *options) for place in ("data", "copy")
                )
                print(f"{name:16}", *(f"{seconds:6.1f} s, {peak:4.0f} MB" for seconds, peak in runs), flush=True)


def _write_each_form(folder: Path, count: int) -> None:
    import pyarrow.parquet

    pixels = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
    for name in ("folder", "shards"):
        (folder / name).mkdir(parents=True)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"folder/{number}.png")
    for kind in ("zip", "tar", "gztar"):
        shutil.make_archive(str(folder / "d"), kind, folder / "folder")
    np.savez(folder / "d.npz", images=pixels)
    np.savez_compressed(folder / "compressed.npz", images=pixels)
    for shard, numbers in enumerate(np.array_split(np.arange(count), 4)):
        cells = [{"bytes": (folder / f"folder/{number}.png").read_bytes(), "path": None} for number in numbers]
        pyarrow.parquet.write_table(pyarrow.table({"image": cells}), folder / f"shards/{shard}.parquet")
