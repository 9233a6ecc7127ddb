"""Lanes in forked processes."""

import os
import signal
import sys
import threading
from contextlib import suppress

import psutil
import pytest
import torch
from support import Wrapped, batch, deepfool, picture, rows, start, tiny, write_pictures

from deepfool_cli import attack, load_model
from deepfool_cli.engine import lanes, loop, worker
from deepfool_cli.errors import DeepFoolError
from deepfool_cli.machine import cores

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or cores() < 2 or torch.cuda.is_available(), reason="lanes are not forked here"
)


@pytest.fixture
def forks(monkeypatch):
    made, fork = [], os.fork
    monkeypatch.setattr(lanes, "cores", lambda: 2)
    monkeypatch.setattr(os, "fork", lambda: made.append(pid := fork()) or pid)
    return made


@pytest.mark.parametrize("options", [{}, {"batch_size": 1, "format": "jpeg"}, {"norm": "inf", "size": "model"}])
def test_processes_give_what_threads_give_and_are_gone_afterwards(options, card, forks, monkeypatch):
    model, pictures = load_model(card), [picture(seed) for seed in range(40)]
    forked = attack(model, pictures, **options)
    assert len(forks) == 2 and not any(map(psutil.pid_exists, forks))
    monkeypatch.setattr(lanes, "can_fork", lambda: False)
    threaded = attack(model, pictures, **options)
    assert len(forks) == 2 and forked.success.any()
    assert torch.equal(forked.images, threaded.images) and forked.gradients.equal(threaded.gradients)


def test_a_lane_that_cannot_fork_gets_a_thread(card, forks, monkeypatch):
    fork = os.fork

    def only_one():
        if forks:
            raise BlockingIOError
        return fork()

    monkeypatch.setattr(os, "fork", only_one)
    assert attack(load_model(card), batch(40)).success.all() and len(forks) == 1


def test_a_models_own_code_is_never_run_in_a_worker(forks, monkeypatch):
    monkeypatch.setattr("deepfool_cli.api.preparation.UNTUNED_VALUES", 0)
    assert attack(Wrapped(tiny(), lambda x: x if x.sum() > 0 else -x), batch(40)).success.all() and not forks
    assert attack(Wrapped(tiny()), batch(40)).success.all() and forks  # this one is taped


def test_nothing_is_forked_beside_another_working_thread():
    assert worker.can_fork()
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    allowed = worker.can_fork()
    done.set()
    other.join()
    assert not allowed


def test_an_exported_file_runs_although_loading_it_gives_autograd_threads(tmp_path, out):
    torch.export.save(torch.export.export(tiny(), (batch(1) / 255,)), tmp_path / "m.pt2")
    inputs = write_pictures(tmp_path / "in", [f"{number}.png" for number in range(40)])
    deepfool("attack", inputs, "-o", out, "-m", tmp_path / "m.pt2", "--mean", 0, "--std", 1)
    assert [row["status"] for row in rows(out)] == ["fooled"] * 40


def test_a_workers_error_reaches_the_caller(card, forks, monkeypatch):
    monkeypatch.setattr(loop, "advance", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        attack(load_model(card), batch(40))
    assert forks and not any(map(psutil.pid_exists, forks))


def test_an_interruption_while_forking_leaves_no_worker_and_no_changed_setting(card, forks, monkeypatch):
    fork, threads = os.fork, torch.get_num_threads()

    def interrupted_at_the_second():
        if forks:
            raise KeyboardInterrupt
        return fork()

    monkeypatch.setattr(os, "fork", interrupted_at_the_second)
    with suppress(KeyboardInterrupt):
        attack(load_model(card), batch(40))
    assert len(forks) == 1 and not psutil.pid_exists(forks[0]) and torch.get_num_threads() == threads


def test_a_killed_worker_is_an_error_and_not_a_hang(card, forks, monkeypatch):
    ours = os.getpid()
    monkeypatch.setattr(loop, "advance", lambda *_: os.getpid() != ours and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(DeepFoolError, match="worker process was killed"):
        attack(load_model(card), batch(40))


def test_workers_neither_outlive_a_killed_run_nor_hold_its_lock(card, out, tmp_path):
    inputs = write_pictures(tmp_path / "in", ["a.png", "b.png"])
    with start("attack", "--files-from", "-", "-o", out, "-m", card, "--print", "csv") as run:
        print(inputs / "a.png", file=run.stdin, flush=True)
        assert run.stdout.readline() and "fooled" in run.stdout.readline()
        workers = psutil.Process(run.pid).children()
        assert len(workers) > 1
        for each in workers:
            each.suspend()
        run.kill()
        run.wait()
        deepfool("attack", inputs, "-o", out, "-m", card)
        for each in workers:
            each.resume()
        assert run.stdout.read() == ""  # it ends once no process has it open
