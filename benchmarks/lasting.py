"""Images that keep working: through an upload, on other models, and inside a mask.

The services and the baseline are written here, and share nothing with the package.
"""

import io
import random
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision import transforms

import deepfool_cli
from deepfool_cli.data import masks
from deepfool_cli.data.find import Finder
from deepfool_cli.models.card import model_options
from deepfool_cli.results.rows import Row
from deepfool_cli.results.stored_run import StoredRun
from deepfool_cli.run.job import Job
from deepfool_cli.settings import Radius, Request, Settings

from .contest import Contest

UPLOADS = 12  # of each file, through each service
OTHER_MODELS = ("resnet50:IMAGENET1K_V1", "timm:convnext_tiny.fb_in1k", "hf:google/vit-base-patch16-224")
EIGHT_LEVELS = Radius("inf", 8 / 255)


def with_pillow(image: Image.Image, rng: random.Random) -> Image.Image:
    if rng.random() < 0.5:
        kind = rng.choice([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
        image = image.resize(_shrunk(image, rng), kind)
    image.save(file := io.BytesIO(), "JPEG", quality=rng.randint(70, 95))
    return Image.open(file)


def with_opencv(image: Image.Image, rng: random.Random) -> Image.Image:
    pixels = np.asarray(image)[..., ::-1]
    if rng.random() < 0.5:
        kind = rng.choice([cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC])
        pixels = cv2.resize(pixels, _shrunk(image, rng), interpolation=kind)
    file = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, rng.randint(70, 95)])[1]
    return Image.fromarray(cv2.imdecode(file, cv2.IMREAD_COLOR_RGB))


def _shrunk(image: Image.Image, rng: random.Random) -> tuple[int, int]:
    factor = rng.uniform(0.6, 1)
    return round(image.width * factor), round(image.height * factor)


def momentum_with_resizing(model: nn.Module, view: Callable[[Tensor], Tensor], x: Tensor, radius: float) -> Tensor:
    """Ten steps of M-DI²-FGSM (Xie and others, CVPR 2019), each a fifth of the radius. `view` gives the crop."""
    rng, classes = random.Random(0), model(view(x)).argmax(1)
    adversarial, momentum = x, torch.zeros_like(x)
    for _ in range(10):
        adversarial = adversarial.detach().requires_grad_()
        seen = view(adversarial)
        if rng.random() < 0.7:
            room = rng.randint(1, seen.shape[-1] // 10)
            left, top = rng.randint(0, room), rng.randint(0, room)
            seen = functional.interpolate(seen, seen.shape[-1] - room, mode="bilinear")
            seen = functional.pad(seen, (left, room - left, top, room - top))
        (gradient,) = torch.autograd.grad(functional.cross_entropy(model(seen), classes), adversarial)
        momentum = momentum + gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
        adversarial = (adversarial + radius / 5 * momentum.sign()).clamp(x - radius, x + radius).clamp(0, 1)
    return (255 * adversarial.detach()).round().byte().cpu()


@contextmanager
def _attacked(arguments: Namespace, title: str, **options: Any) -> Iterator[list[tuple[Row, Image.Image | None]]]:
    """Files to files. It begins a line of the table, for the caller to end."""
    request = Request(Settings.from_options(**options), model_options(arguments.model, arguments.weights))
    job = Job(request, device=arguments.device)
    with tempfile.TemporaryDirectory() as folder:
        job.run(Finder().named(arguments.paths), folder)
        rows = StoredRun.read(folder).rows
        gradients = [row.gradients or 0 for row in rows]
        _begin_line(title, job.summary.seconds / len(rows), fmean(gradients), max(gradients))
        yield [(row, Image.open(Path(folder, row.output)) if row.output else None) for row in rows]
    print(flush=True)


def _begin_line(title: str, seconds: float, gradients: float, most: int) -> None:
    print(f"{title:42}{seconds:6.2f} s an image, {gradients:4.1f} gradients (most {most}):", end=" ")


@torch.no_grad()
def _answer(classifier: deepfool_cli.Classifier, image: Image.Image | Tensor) -> int:
    """A tensor is a crop, which is not zoomed again."""
    if isinstance(image, Image.Image):
        image = torch.from_numpy(classifier.preprocessing.view(np.array(image.convert("RGB")))).permute(2, 0, 1) / 255
    return int(classifier.module(image[None]).argmax())


def uploads(arguments: Namespace) -> None:
    classifier, least = deepfool_cli.load_model(arguments.model, weights=arguments.weights), {}
    print(f"\n{classifier.name}, {len(arguments.paths)} photos, {UPLOADS} uploads of each")
    runs: dict[str, dict[str, Any]] = {
        "(defaults)": {},
        "--survive jpeg:70 --survive scale:0.6": {"survive": ("jpeg:70", "scale:0.6")},
    }
    for title, options in runs.items():
        with _attacked(arguments, title, **options) as results:
            sizes = {row.input: row.l2 for row, _ in results if row.l2}
            least = least or sizes
            ratio = fmean(sizes.values()) / fmean(least.values())
            typical = geometric_mean(sizes[path] / least[path] for path in sizes.keys() & least.keys())
            print(f"mean L2 {fmean(sizes.values()):.3f} ({ratio:.2f}x; geometric mean {typical:.2f}x)", end="")
            for service in (with_pillow, with_opencv):
                rng = random.Random(0)
                survived = (
                    file is not None and _answer(classifier, service(file, rng)) != row.clean_class
                    for row, file in results
                    for _ in range(UPLOADS)
                )
                print(f", {fmean(survived):.1%} {service.__name__}", end="")


def _transfer(arguments: Namespace, size: str) -> None:
    contest = Contest(arguments.model, arguments.weights, arguments.device, arguments.paths)
    others, steps = list(map(deepfool_cli.load_model, OTHER_MODELS)), contest.classifier.preprocessing
    print(f"\nfrom {contest.classifier.name} at L∞ 8/255 to {', '.join(OTHER_MODELS)}; {len(arguments.paths)} photos")
    sources, view = list(contest.crops), torch.clone
    if size == "original":
        sources = [transforms.functional.pil_to_tensor(Image.open(path).convert("RGB")) for path in arguments.paths]
        view = transforms.Compose([transforms.Resize(steps.resize), transforms.CenterCrop(steps.crop)])

    def answers(files: list[Tensor]) -> Tensor:
        images = [transforms.functional.to_pil_image(file) if size == "original" else file / 255 for file in files]
        return torch.tensor([[_answer(other, image) for image in images] for other in others])

    def print_shares(files: list[Tensor]) -> None:
        shares = (answers(files) != before).float().mean(1)
        print(*(f"{share:.1%}" for share in shares), f"mean {shares.mean():.1%}", end="")

    before, started = answers(sources), time.perf_counter()
    batches = (source[None].to(arguments.device) / 255 for source in sources)
    baseline = [momentum_with_resizing(contest.plain, view, x, EIGHT_LEVELS.value)[0] for x in batches]
    _begin_line("momentum with random resizing", (time.perf_counter() - started) / len(sources), 10, 10)
    print_shares(baseline)
    print()
    with _attacked(arguments, f"--radius linf:8/255 --size {size}", radius=EIGHT_LEVELS, size=size) as results:
        pairs = zip(results, sources, strict=True)
        print_shares([transforms.functional.pil_to_tensor(file) if file else source for (_, file), source in pairs])


def transfer(arguments: Namespace) -> None:
    """Whole photos, which each model resizes and crops in its own way."""
    _transfer(arguments, "original")


def transfer_crops(arguments: Namespace) -> None:
    """As in papers, every model sees the same crop."""
    _transfer(arguments, "model")


def sure(arguments: Namespace) -> None:
    print(f"\n{arguments.model}, {len(arguments.paths)} photos")
    with _attacked(arguments, "--radius linf:8/255 --target toaster", radius=EIGHT_LEVELS, target="toaster") as results:
        print(f"{fmean((row.adv_prob or 0) >= 0.99 for row, _ in results):.1%} reach 99% confidence", end="")


def masked(arguments: Namespace) -> None:
    print(f"\n{arguments.model}, {len(arguments.paths)} photos")
    for box in ("0,0,0.5,0.5", "0.25,0.25,0.75,0.75"):
        with _attacked(arguments, f"--mask {box}", mask=masks.named(box)) as results:
            sizes = [row.l2 for row, _ in results if row.l2]
            print(f"{len(sizes) / len(results):.1%} fooled, mean L2 {fmean(sizes):.3f}", end="")
