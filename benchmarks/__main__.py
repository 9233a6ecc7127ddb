"""python -m benchmarks --photos FOLDER [SUITE...]"""

import argparse
import os
import warnings
from pathlib import Path

import torch

from deepfool_cli.data.find import Finder
from deepfool_cli.machine import cores

from . import attacks, evaluation, hardened, lasting, overheads, process

SUITES = {
    suite.__name__: suite
    for suite in (
        *(attacks.foolbox, attacks.refine, attacks.floats, attacks.linf, attacks.options, attacks.share),
        *(attacks.mnist, attacks.rho, process.startup, process.scale, process.large, process.page),
        *(hardened.hardened, evaluation.autoattack, evaluation.apgd),
        *(evaluation.published, evaluation.beside_published),
        *(overheads.routes, overheads.training, overheads.datasets),
        *(lasting.uploads, lasting.transfer, lasting.transfer_crops, lasting.sure, lasting.masked),
    )
}


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description="deepfool beside its peers; see docs/performance.md")
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--photos", required=True, help="a folder of photos")
    parser.add_argument("--count", type=int, help="use only this many, evenly spread")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--weights")
    parser.add_argument("--device", default="cuda" if gpu else "cpu")
    parser.add_argument("--peer-batch", type=int, nargs="+", default=(32, 64, 128) if gpu else (1, 2, 8))
    parser.add_argument("--mnist", type=Path, help="a folder with mnist_test.npz and lenet.safetensors")
    parser.add_argument("--hardened", type=Path, help="a folder of cards and their images; see docs/development.md")
    parser.add_argument("--published", type=Path, help="a folder of cards with published answers; likewise")
    parser.add_argument("--refine", type=int, default=0, help="for the published suite")
    arguments = parser.parse_args()

    paths = [item.path for item in Finder().named([arguments.photos])] if os.path.isdir(arguments.photos) else []
    if not paths:
        parser.error(f"no photos in {arguments.photos}")
    if {"mnist", "rho"} & set(arguments.suites) and not arguments.mnist:
        parser.error("the mnist and rho suites need --mnist")
    if {"hardened", "autoattack"} & set(arguments.suites) and not arguments.hardened:
        parser.error("the hardened and autoattack suites need --hardened")
    if {"published", "beside_published"} & set(arguments.suites) and not (arguments.published and arguments.mnist):
        parser.error("the published suites need --published and --mnist")
    count = min(arguments.count or len(paths), len(paths))
    arguments.paths = [paths[index * len(paths) // count] for index in range(count)]

    warnings.simplefilter("ignore")
    hardware = torch.cuda.get_device_name() if arguments.device != "cpu" else torch.cpu.get_capabilities()["cpu_name"]
    print(f"{hardware}, {cores()} cores, torch {torch.__version__}")
    for name in arguments.suites:
        SUITES[name](arguments)


main()
