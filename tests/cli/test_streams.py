"""Pipes, terminals, options and exit codes, with real processes."""

import contextlib
import csv
import io
import json
import os
import pty
import subprocess
import sys
import termios

import pytest
from PIL import Image
from support import TINY_CARD, deepfool, environment, process, rows, srun, start, wait_until, write_pictures

NOISY = """
import os, support

def model():
    print("python noise")
    os.write(1, b"descriptor noise")
    return support.tiny()
"""


def test_stdout_holds_only_rows_whatever_the_model_prints(inputs, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "noisy.toml").write_text(TINY_CARD.replace("support:tiny", "noisy.py:model"))
    command = ("attack", "in", "-o", "out", "-m", "noisy.toml", "--overwrite", "--print")
    done = deepfool(*command, "jsonl", cwd=tmp_path)
    printed = [json.loads(line) for line in done.stdout.splitlines()]
    assert "python noise" in done.stderr and "4 fooled" in done.stderr and len(printed) == 4
    for row in printed:
        assert (type(row["l2"]), type(row["iterations"]), row["label"]) == (float, int, None)
        assert (tmp_path / row["output"]).is_file()

    done = deepfool(*command, "csv", "-q", cwd=tmp_path)
    printed = sorted(csv.DictReader(io.StringIO(done.stdout)), key=lambda row: row["input"])
    assert printed == [row | {"output": "out/" + row["output"]} for row in rows(tmp_path / "out")]
    assert done.stderr == ""


@pytest.mark.threads
def test_a_slow_producer_gets_each_result_at_once(inputs, card, tmp_path):
    with start("attack", "--files-from", "-", "-o", "out", "-m", card, "--print", "path", cwd=tmp_path) as run:
        for count, name in enumerate(["in/four.png", "in/a/one.png"], 1):
            print(name, file=run.stdin, flush=True)
            assert run.stdout.readline() == f"out/{name}\n" and (tmp_path / "out" / name).is_file()
            wait_until(lambda n=count: (tmp_path / "out/results.csv").exists() and len(rows(tmp_path / "out")) == n)
        run.stdin.close()
        assert run.wait(60) == 0


FAILING_WORKER = """
from deepfool_cli.engine import loop
from deepfool_cli.cli import main

def advance(*arguments):
    raise ZeroDivisionError("in the worker")

loop.advance = advance
main()
"""


@pytest.mark.threads
def test_a_failing_worker_ends_a_stream_that_is_still_open(inputs, card, out):
    command = [sys.executable, "-c", FAILING_WORKER, "attack", "--files-from", "-", "-o", out, "-m", card]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--batch-size", "1"], env=environment(), text=True, **pipes) as run:
        print(inputs / "four.png", file=run.stdin, flush=True)
        assert run.wait(120) == 1 and "ZeroDivisionError: in the worker" in run.stderr.read()


def test_launched_processes_refuse_to_share_a_pipe(out):
    for name in ("-", "/dev/stdin"):
        assert "in a file" in srun(0, 2, "attack", "--files-from", name, "-o", out, code=2).stderr


def test_nul_separates_paths_in_and_out(card, tmp_path):
    name = write_pictures(tmp_path, ["line\nbreak.png"]) / "line\nbreak.png"
    command = ("attack", "--files-from", "-", "-o", "out", "-m", card, "--print", "path")
    assert deepfool(*command, "-0", input=f"{name}\0{name}\0", cwd=tmp_path).stdout == "out/line\nbreak.png\0"
    assert "add -0" in deepfool(*command, input=f"{name}\0", cwd=tmp_path, code=2).stderr
    assert "no images" in deepfool(*command, "--overwrite", input="", cwd=tmp_path, code=2).stderr
    assert len(rows(tmp_path / "out")) == 1


def test_a_closed_pipe_ends_quietly(inputs, card, out):
    with start("attack", inputs, "-o", out, "-m", card, "--print", "path", "-q") as run:
        run.stdout.close()
        assert (run.wait(120), run.stderr.read()) == (141, "")
    assert len(rows(out)) == 1


def test_one_image_is_filtered_as_it_would_be_in_a_folder(attack, inputs, card, out):
    attack(inputs / "four.png")
    done = deepfool("attack", "-", "-o", "-", "-m", card, input=(inputs / "four.png").read_bytes(), text=False)
    assert Image.open(io.BytesIO(done.stdout)).tobytes() == Image.open(out / "four.png").tobytes()
    failed = deepfool("attack", "-", "-o", "-", "-m", card, input="not a picture", code=1)
    assert failed.stdout == "" and "no image written" in failed.stderr


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with start(*arguments, stdout=theirs, stderr=theirs, stdin=subprocess.DEVNULL) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:
            while chunk := screen.read(4096):
                shown += chunk
    return run.returncode, shown.decode()


def test_a_terminal_gets_a_progress_bar_but_never_an_image(inputs, card, out):
    code, shown = on_a_terminal("attack", inputs, "-o", out, "-m", card)
    assert code == 0 and "0/4" in shown and "4 fooled" in shown
    code, shown = on_a_terminal("attack", "-", "-o", "-")
    assert code == 2 and "terminal" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing does not exist"),
        ("empty", "no images found"),
        ("", "give the files"),
        ("-", "--files-from"),
        ("in -m resnet81", "did you mean resnet18"),
        ("in -m absent.toml", "cannot read"),
        ("in --weights in/four.png", "not a state dict"),
        ("in --device tpu", "cannot use the device tpu"),
        ("in --shard 2/2", "I/N"),
        ("in --candidates 1", "candidates"),
        ("in --overshoot nan", "overshoot"),
        ("in --quality 80", "only to format jpeg"),
        ("in --format npy --size original", "size original"),
        ("in --method fgsm --refine 3", "cannot be refined"),
        ("in --method slow", "--method"),
        ("in -m resnet81 --model=resnet18", "--model is given 2 times"),
        ("in --method paper --method fgsm", "--method is given 2 times"),
        ("in -o in/four.png", "must be a folder"),
    ],
)
def test_a_run_that_cannot_start_says_why_in_one_line(arguments, message, inputs, tmp_path, out):
    (tmp_path / "empty").mkdir()
    output = () if "-o" in arguments.split() else ("-o", out)
    done = deepfool("attack", *output, *arguments.split(), cwd=tmp_path, code=2)
    assert message in done.stderr and done.stderr.count("\n") == 1
    assert done.stdout == "" and not out.exists()


def test_error_rows_exit_1_and_are_told_even_when_quiet(inputs, card, out):
    (inputs / "\x1b[2Jempty.png").touch()
    done = deepfool("attack", inputs, "-o", out, "-m", card, "-q", code=1)
    assert done.stderr == f"{inputs}/\\x1b[2Jempty.png: the file is empty\n"


def test_options_come_from_variables_but_a_card_does_not(inputs, card, out):
    variables = environment(DEEPFOOL_OUTPUT=str(out), DEEPFOOL_MAX_ITER="7", DEEPFOOL_FORMAT="npy")
    deepfool("attack", inputs, "-m", card, env=variables)
    settings = json.loads((out / "run.json").read_text())["settings"]
    assert (settings["max_iter"], settings["format"]) == (7, "npy")
    assert "--model" in deepfool("attack", inputs, env=variables | {"DEEPFOOL_MODEL": str(card)}, code=2).stderr


def test_the_shell_completes_options():
    asking = environment(_DEEPFOOL_COMPLETE="bash_complete", COMP_WORDS="deepfool attack --method p", COMP_CWORD="3")
    assert process(env=asking).stdout.split() == ["plain,paper"]


@pytest.mark.long
def test_models_are_listed_and_a_fetched_one_runs_with_no_cache(inputs, tmp_path, out):
    listed = deepfool("models", "list").stdout
    assert len({line.partition(":")[0] for line in listed.splitlines()[1:]}) >= 80 and "FEATURES" not in listed
    card = deepfool("models", "fetch", "resnet18", "--to", tmp_path / "models").stdout.strip()
    offline = environment(HF_HOME=str(tmp_path / "none"), TORCH_HOME=str(tmp_path / "none"), HF_HUB_OFFLINE="1")
    process("attack", inputs / "four.png", "-o", out, "-m", card, env=offline)
    assert "1 already done" in deepfool("attack", inputs / "four.png", "-o", out, "-m", "resnet18").stderr
