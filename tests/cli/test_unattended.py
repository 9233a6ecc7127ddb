"""Cron, signals and launchers, with real processes."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import (
    DEEPFOOL,
    assert_complete,
    batch,
    deepfool,
    environment,
    long,
    process,
    rows,
    start,
    wait_until,
    write_pictures,
)

pytestmark = pytest.mark.threads


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("many"), [f"{n % 3}/{n:03}.png" for n in range(60)])


@pytest.mark.parametrize("seed", [long(0), 1, *map(long, range(2, 50 if os.environ.get("DEEPFOOL_TEST_ALL") else 4))])
def test_a_killed_run_resumes_whole(seed, many, card, out):
    rng = random.Random(seed)
    options = ("-o", out, "-m", card, "--batch-size", rng.choice([1, 8, 64]), "--print", "jsonl")
    command = ("attack", many, *options)
    with start(*command, "--files-from", "-") as run:  # the open list keeps it from ending before the kill
        printed = [run.stdout.readline() for _ in range(0 if seed % 5 == 0 else rng.randrange(1, 40))]
        time.sleep(rng.uniform(0, 0.01 if printed else 2))
        run.kill()
        assert run.wait() == -signal.SIGKILL
    assert not printed or "unfinished" in deepfool("report", out).stdout
    again = deepfool(*command).stdout.splitlines()
    assert not {json.loads(line)["input"] for line in printed} & {json.loads(line)["input"] for line in again}
    assert_complete(out, sorted(many.rglob("*.png")))


@pytest.mark.long
def test_a_run_in_batches_stops_on_a_signal_or_a_closed_pipe(card, out, tmp_path):
    np.save(tmp_path / "set.npy", batch(5000).numpy())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE):
        with start("attack", tmp_path / "set.npy", "-o", out, "-m", card, "--print", "path") as run:
            run.stdout.readline()
            run.stdout.close() if number == signal.SIGPIPE else run.send_signal(number)
            try:
                assert run.wait(60) in (-number, 128 + number)
            finally:
                run.kill()
    assert 0 < len(rows(out)) < 5000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_run_cleanly(number, many, card, out):
    with start("attack", many, "-o", out, "-m", card, "--batch-size", 1, "--refine", 200, "--print", "path") as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait(60) == -number
        assert run.stderr.read().count("\n") == 1  # the opening line
    assert 0 < len(rows(out)) < 60
    assert_complete(out, [row["input"] for row in rows(out)])


def test_a_folder_in_use_is_refused_until_its_run_dies(inputs, card, out):
    command = ("attack", inputs, "-o", out, "-m", card)
    with start("attack", "--files-from", "-", "-o", out, "-m", card) as waiting:
        wait_until((out / ".deepfool-0-of-1.lock").exists)
        for shard in ("0/1", "1/2"):
            assert "another run" in deepfool(*command, "--shard", shard, "--overwrite", code=75).stderr
        waiting.kill()
    deepfool(*command)


@pytest.mark.parametrize("limit", [100, 15_000])
def test_a_failing_write_exits_74_and_a_rerun_completes(limit, many, card, out):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    command = ("attack", many, "-o", out, "-m", card, "-q")
    failed = process(*command, code=74, preexec_fn=limit_file_size, env=environment(PYTHONDONTWRITEBYTECODE="1"))
    assert failed.stderr == f"deepfool: cannot write to {out}: File too large\n"
    deepfool(*command)
    assert_complete(out, sorted(many.rglob("*.png")))


def test_it_runs_quietly_with_no_environment_and_an_idle_rerun_skips_torch(tmp_path, out):
    inputs = write_pictures(tmp_path / "in", ["one.png"], size=(300, 260))
    deepfool("models", "fetch", "resnet18")
    caches = {name: os.environ[name] for name in ("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME") if name in os.environ}
    closed_port = {"HF_ENDPOINT": "http://127.0.0.1:1"}
    done = process("attack", inputs, "-o", out, "-q", env=caches | closed_port, cwd="/", stdin=subprocess.DEVNULL)
    assert done.stdout == done.stderr == ""
    for arguments in (("attack", inputs, "-o", out), ("report", out), ("--help",), ("--version",), ("attack", "-h")):
        imports = process(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert " click" in imports and " torch" not in imports


@pytest.mark.long
def test_two_torchrun_processes_match_one_even_when_a_rank_fails(many, card, tmp_path):
    (tmp_path / "broken.png").touch()
    arguments = ["attack", many, tmp_path / "broken.png", "-m", card, "--device", "cpu", "--batch-size", "1", "-o"]
    deepfool(*arguments, tmp_path / "one", code=1)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    launcher += ["--master-port", str(20_000 + os.getpid() % 10_000)]
    both = subprocess.run([*launcher, *DEEPFOOL[1:], *arguments, tmp_path / "two"], env=environment(), timeout=300)
    assert both.returncode != 0
    assert {".deepfool-0-of-2.lock", ".deepfool-1-of-2.lock"} <= set(os.listdir(tmp_path / "two"))
    one, two = ([(row["input"], row["status"]) for row in rows(tmp_path / name)] for name in ("one", "two"))
    assert one == two and len(two) == 61


def test_the_users_own_model_starts_without_torchvision(inputs, card, out):
    imports = process("attack", inputs, "-o", out, "-m", card, env=environment(PYTHONPROFILEIMPORTTIME="1")).stderr
    assert " torch\n" in imports and "torchvision" not in imports
