"""Whole processes: start-up, idle reruns, memory, large photos and large reports."""

import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from deepfool_cli.results.rows import csv_header, csv_line
from deepfool_cli.results.stored_run import StoredRun

DEEPFOOL = (sys.executable, "-m", "deepfool_cli")
SMALL_MODEL = """
import torch

def model():
    layer = torch.nn.Linear(3 * 16 * 16, 10, bias=False)
    layer.weight.data = torch.randn(10, 3 * 16 * 16, generator=torch.Generator().manual_seed(0))
    return torch.nn.Sequential(torch.nn.Flatten(), layer)
"""


def measure(*command: str | Path, repeats: int = 1) -> tuple[float, float]:
    """The least seconds, and the peak megabytes of the command and its workers, with shared pages counted once."""
    return min(_measure(command) for _ in range(repeats))


def _measure(command: Sequence[str | Path]) -> tuple[float, float]:
    peak, ended = 0, threading.Event()

    def watch(process: psutil.Process) -> None:
        nonlocal peak
        while not ended.wait(0.25):
            with suppress(psutil.Error):
                family = (process, *process.children())
                peak = max(peak, sum(member.memory_full_info().pss for member in family))

    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        threading.Thread(target=watch, args=(psutil.Process(run.pid),), daemon=True).start()
    ended.set()
    assert not run.returncode, command
    return time.perf_counter() - started, peak / 1e6


def startup(arguments: Namespace) -> None:
    print(f"\n--help: {measure(*DEEPFOOL, '--help', repeats=5)[0]:.3f} s")
    imports, _ = measure(sys.executable, "-c", "import torch, torchvision", repeats=5)
    with tempfile.TemporaryDirectory() as folder:
        photo = Path(folder, "photo.jpg")
        Image.open(arguments.paths[len(arguments.paths) // 2]).convert("RGB").resize((400, 300)).save(photo)
        whole, _ = measure(*DEEPFOOL, "attack", photo, "-o", f"{folder}/out", "-q", "--overwrite", repeats=5)
    print(f"one small photo: {whole:.2f} s, which is {whole - imports:.2f} s more than importing torch and torchvision")


def scale(arguments: Namespace) -> None:
    """A growing folder of 16 x 16 images and a linear model, so that all but the model is measured."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small.py").write_text(SMALL_MODEL)
        Path(folder, "small.toml").write_text('architecture = "small.py:model"\nresize = 16\nmean = 0.5\n')
        made = 0
        print()
        for count in (100, 2_000, 20_000, 100_000):
            for number in range(made, count):
                path = Path(folder, "in", str(number // 1000), f"{number}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)).save(path)
            made = count
            command = (*DEEPFOOL, "attack", f"{folder}/in", "-o", f"{folder}/{count}", "-qm", f"{folder}/small.toml")
            (seconds, megabytes), (idle, _) = measure(*command), measure(*command, repeats=2)
            print(f"{count:7} files: {seconds:6.1f} s, peak {megabytes:.0f} MB; idle rerun {idle:.2f} s", flush=True)


def large(arguments: Namespace) -> None:
    """12-megapixel photos: the given ones enlarged, with sensor-like noise so that they compress as real ones do."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        photos = [Path(folder, f"{number}.jpg") for number in range(24)]
        for number, photo in enumerate(photos):
            with Image.open(arguments.paths[number % len(arguments.paths)]) as image:
                pixels = np.asarray(image.convert("RGB").resize((4000, 3000)), dtype=np.int16)
            noise = rng.integers(-4, 5, pixels.shape, dtype=np.int16)
            Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(photo, quality=92)
        started = time.perf_counter()
        for photo in photos[:4]:
            Image.open(photo).convert("RGB").save(io.BytesIO(), "PNG", compress_level=1)
        codec = (time.perf_counter() - started) / 4
        print(f"\none decode and one level-1 PNG encode: {codec:.2f} s")
        for count in (8, 24):
            seconds, megabytes = measure(*DEEPFOOL, "attack", *photos[:count], "-o", f"{folder}/{count}", "-q")
            each = seconds / count
            print(f"{count} photos: {each:.2f} s each with start-up, {each / codec:.2f}x; peak {megabytes:.0f} MB")


def page(arguments: Namespace) -> None:
    """A real run's rows, repeated to 50,000. Each has a link to its source, so any can get pictures."""
    with tempfile.TemporaryDirectory() as folder:
        measure(*DEEPFOOL, "attack", *arguments.paths[:16], "-o", f"{folder}/out", "-q")
        rows = StoredRun.read(f"{folder}/out").rows
        with open(f"{folder}/out/results.csv", "w", encoding="utf-8") as file:
            file.write(csv_header())
            for number in range(50_000):
                row, link = rows[number % len(rows)], f"{folder}/ILSVRC2012_val_{number:08}.JPEG"
                os.symlink(row.input, link)
                file.write(csv_line(row._replace(input=link)))
        seconds, _ = measure(*DEEPFOOL, "report", f"{folder}/out", "--html", f"{folder}/page.html", "-q")
        print(f"\npage for 50,000 rows: {seconds:.1f} s, {os.path.getsize(f'{folder}/page.html') / 1e6:.1f} MB")
