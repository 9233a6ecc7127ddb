import os
from pathlib import Path

import pytest
import torch
from support import TINY_CARD, write_pictures

from deepfool_cli import machine

# A download that stalls should fail its test. And the hub's client overflows on a limit that is meant as "never".
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

# Once a test has used torch.export, the first backward pass would start threads, and no later test could fork.
torch.zeros((), requires_grad=True).backward()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "data" in item.fixturenames:
            item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def thread_count(request, monkeypatch):
    """Tests already run side by side, and on tiny models a second thread only waits for the first."""
    if not any(map(request.node.get_closest_marker, ("threads", "long"))):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(machine.cores())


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
    """`deepfool attack` with the tiny model. It returns the rows that it made, and raises its errors."""
    from deepfool_cli.data.find import Finder
    from deepfool_cli.machine import Shard
    from deepfool_cli.models.card import model_options
    from deepfool_cli.run.job import Job
    from deepfool_cli.settings import Request, Settings

    class Recorder(list):
        def start(self, total):
            pass

        def row(self, row):
            self.append(row._asdict())

    def run(*paths, output=out, model=card, weights=None, labels=None, overwrite=False, shard="0/1", **options):
        batch_size, model = (
            options.pop("batch_size", None),
            model_options(str(model), weights, options.pop("classes", None)),
        )
        request, done = Request(Settings.from_options(**options), model, labels and str(labels)), Recorder()
        job = Job(request, done, "cpu", batch_size, Shard.parse(shard), overwrite)
        job.run(Finder(str(output)).named(list(map(str, paths))), str(output))
        return sorted(done, key=lambda row: row["input"])

    return run
