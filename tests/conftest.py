import os
from pathlib import Path

import pytest
import torch
from support import TINY_CARD, write_pictures

# Once a test has used torch.export, the first backward pass would start threads, and no later test could fork.
torch.zeros((), requires_grad=True).backward()


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("DEEPFOOL_TEST_DATA"):
        pytest.skip("DEEPFOOL_TEST_DATA is not set")
    return Path(os.environ["DEEPFOOL_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def photos(data):
    return sorted((data / "photos").glob("*/*"))


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    path = tmp_path_factory.mktemp("card") / "tiny.toml"
    path.write_text(TINY_CARD)
    return path


@pytest.fixture
def inputs(tmp_path):
    return write_pictures(tmp_path / "in", ["a/one.png", "a/two.jpg", "b/three.png", "four.png"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def attack(card, out):
    """`deepfool attack` with the tiny model, run in this process to spare each test the import of torch."""
    from deepfool_cli.run.inputs import Shard, from_arguments
    from deepfool_cli.run.job import Job
    from deepfool_cli.run.manifest import Request
    from deepfool_cli.settings import Settings

    class Recorder(list):
        row = list.append

        def start(self, total):
            pass

    def run(*paths, output=out, model=card, weights=None, labels=None, overwrite=False, shard="0/1", **options):
        batch_size, classes = options.pop("batch_size", None), options.pop("classes", None)
        request = Request(Settings.from_options(**options), str(model), weights, classes, labels and str(labels))
        job, done = Job(request, "cpu", batch_size, Shard.parse(shard), overwrite), Recorder()
        job.run(from_arguments(list(map(str, paths)), str(output)), False, str(output), done)
        return sorted(done, key=lambda row: row["input"])

    return run
