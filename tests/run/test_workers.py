"""Workers in threads and in forked processes, and the inbox that feeds them."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import TINY_CARD, batch, deepfool, files, process, rows, start, tiny, write_pictures

import deepfool_cli
from deepfool_cli import machine
from deepfool_cli.engine import loop
from deepfool_cli.errors import DeepFoolError
from deepfool_cli.run import forking, inbox, workers
from deepfool_cli.run.inbox import Inbox, Task

pytestmark = pytest.mark.threads

can_fork = pytest.mark.skipif(
    sys.platform != "linux" or machine.cores() < 2 or torch.cuda.is_available(), reason="nothing is forked here"
)


@pytest.fixture
def forks(monkeypatch):
    made, fork = [], os.fork
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(os, "fork", lambda: made.append(pid := fork()) or pid)
    return made


@pytest.fixture
def forty(tmp_path):
    return write_pictures(tmp_path / "forty", [f"{number:02}.png" for number in range(40)])


@can_fork
@pytest.mark.parametrize("options", [{}, {"batch_size": 1, "format": "jpeg"}, {"norm": "inf", "size": "model"}])
def test_processes_give_what_threads_give_and_are_gone_afterwards(options, attack, forty, forks, tmp_path, monkeypatch):
    attack(forty, output=(forked := tmp_path / "forked"), **options)
    assert len(forks) == 2 and not any(map(psutil.pid_exists, forks))
    monkeypatch.setattr(workers, "can_fork", lambda: False)
    attack(forty, output=(threaded := tmp_path / "threaded"), **options)
    assert len(forks) == 2 and len(files(forked)) > 20
    assert all((forked / name).read_bytes() == (threaded / name).read_bytes() for name in files(forked))


@can_fork
def test_a_worker_that_cannot_fork_gets_a_thread(attack, forty, forks, monkeypatch):
    fork = os.fork

    def only_one():
        if forks:
            raise BlockingIOError
        return fork()

    monkeypatch.setattr(os, "fork", only_one)
    assert [row["status"] for row in attack(forty)] == ["fooled"] * 40 and len(forks) == 1


@can_fork
def test_a_model_that_uses_another_library_is_never_forked(attack, forty, forks, tmp_path):
    code = "from support import *\nnet = lambda: Wrapped(tiny(), lambda x: x + (through_numpy(x) - x).detach())"
    (tmp_path / "net.py").write_text(code)
    (tmp_path / "net.toml").write_text(TINY_CARD.replace("support:tiny", "net.py:net"))
    assert [row["status"] for row in attack(forty, model=tmp_path / "net.toml")] == ["fooled"] * 40 and not forks


@pytest.mark.parametrize("threads", [1, 2])
def test_the_api_stays_within_its_callers_process_and_thread_count(threads, card, forks, monkeypatch):
    advance, seen, usual = loop.advance, {}, torch.get_num_threads()

    def watched(*arguments):
        seen[threading.get_ident()] = torch.get_num_threads()
        return advance(*arguments)

    monkeypatch.setattr(loop, "advance", watched)
    torch.set_num_threads(threads)
    try:
        assert deepfool_cli.attack(deepfool_cli.load_model(card), batch(40), device="cpu").success.all()
        assert sum(seen.values()) == torch.get_num_threads() == threads and not forks
    finally:
        torch.set_num_threads(usual)


@can_fork
def test_nothing_is_forked_beside_another_working_thread():
    assert forking.can_fork()
    done = threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    allowed = forking.can_fork()
    done.set()
    other.join()
    assert not allowed


def test_an_exported_file_runs_although_loading_it_gives_autograd_threads(forty, tmp_path, out):
    torch.export.save(torch.export.export(tiny(), (batch(1) / 255,)), tmp_path / "m.pt2")
    process("attack", forty, "-o", out, "-m", tmp_path / "m.pt2", "--mean", 0, "--std", 1)
    assert [row["status"] for row in rows(out)] == ["fooled"] * 40


@can_fork
def test_a_workers_error_reaches_the_caller(attack, forty, forks, monkeypatch):
    monkeypatch.setattr(loop, "advance", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        attack(forty)
    assert forks and not any(map(psutil.pid_exists, forks))


@can_fork
def test_an_interruption_while_forking_leaves_no_worker(attack, forty, forks, monkeypatch):
    fork = os.fork

    def interrupted_at_the_second():
        if forks:
            raise KeyboardInterrupt
        return fork()

    monkeypatch.setattr(os, "fork", interrupted_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        attack(forty)
    assert len(forks) == 1 and not psutil.pid_exists(forks[0])


@can_fork
def test_a_killed_worker_is_an_error_and_not_a_hang(attack, forty, forks, monkeypatch):
    ours = os.getpid()
    monkeypatch.setattr(loop, "advance", lambda *_: os.getpid() != ours and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(DeepFoolError, match="worker process was killed"):
        attack(forty)


@can_fork
def test_workers_neither_outlive_a_killed_run_nor_hold_its_lock(card, inputs, out):
    with start("attack", "--files-from", "-", "-o", out, "-m", card, "--print", "csv") as run:
        print(inputs / "four.png", file=run.stdin, flush=True)
        assert run.stdout.readline() and "fooled" in run.stdout.readline()
        children = psutil.Process(run.pid).children()
        assert len(children) > 1
        for child in children:
            child.suspend()
        run.kill()
        run.wait()
        deepfool("attack", inputs, "-o", out, "-m", card)
        for child in children:
            child.resume()
        assert run.stdout.read() == ""  # it ends once no process has it open


def filled(box, sizes):
    """Returns the tasks that the inbox has asked for so far."""
    asked = []
    tasks = (asked.append(number) or Task(number, number, pixels) for number, pixels in enumerate(sizes))
    threading.Thread(target=box.fill, args=(tasks,), daemon=True).start()
    return asked


def test_tasks_are_dealt_in_turn_and_only_a_batch_is_read_ahead():
    asked = filled(box := Inbox(2, 2, 3, streaming=False), [1] * 100)
    assert [list(box.take(worker, 3)) for worker in (1, 0)] == [[1, 3, 5], [0, 2, 4]]
    threading.Event().wait(0.1)
    assert len(asked) <= 13
    box.close()


def test_a_batch_stops_growing_at_the_pixel_budget(monkeypatch):
    monkeypatch.setattr(inbox, "PIXELS_PER_CORE", 250)
    filled(box := Inbox(1, 1, 8, streaming=False), [100] * 5)
    assert list(box.take(0, 8)) == [0, 1, 2] and box.take(0, 5) == {}
    box.hand_over(0, {1: None}, lambda key, result: None)
    assert list(box.take(0, 6)) == [3]
    box.close()


def test_pictures_that_do_not_fit_side_by_side_are_attacked_in_turn(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: 1000 * inbox.BYTES_PER_PIXEL)
    filled(box := Inbox(2, 2, 1, streaming=False), [600, 600])
    assert list(box.take(0, 1)) == [0]
    with ThreadPoolExecutor() as pool:
        second = pool.submit(box.take, 1, 1)
        with pytest.raises(TimeoutError):
            second.result(0.1)
        box.hand_over(0, {0: None}, lambda key, result: None)
        assert list(second.result(10)) == [1]


def test_closing_wakes_a_worker_that_waits_for_its_batch():
    box = Inbox(2, 2, 4, streaming=False)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(box.take, 0, 4)
        box.close()
        assert waiting.result(10) is None
