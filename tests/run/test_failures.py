import errno
import fcntl
import os
import shutil
import subprocess
import threading

import pytest
from support import (
    DEEPFOOL,
    assert_complete,
    deepfool,
    environment,
    files,
    picture,
    process,
    rows,
    start,
    write_pictures,
)
from torchvision.datasets import ImageFolder

from deepfool_cli.errors import WriteError
from deepfool_cli.run.folder import OutputFolder

pytestmark = pytest.mark.threads


def test_the_output_opens_as_an_image_folder(attack, inputs, out):
    attack(inputs / "a", inputs / "b")
    assert ImageFolder(out).classes == ["a", "b"]


@pytest.mark.parametrize("listing", ["-", "list.txt"])
def test_overwrite_from_the_wrong_directory_deletes_nothing(listing, attack, inputs, card, out, tmp_path):
    attack(inputs)
    before = files(out)
    (tmp_path / "list.txt").write_text(names := "four.png\na/one.png\n")
    command = ("attack", "--files-from", listing, "-o", out, "-m", card, "--overwrite")
    assert "none of the inputs exists" in deepfool(*command, input=names, cwd=tmp_path, code=2).stderr
    assert files(out) == before and len(rows(out)) == 4


def test_every_row_is_true_whenever_an_image_is_replaced(attack, inputs, out, monkeypatch):
    attack(inputs)
    old = {row["output"]: (row["l2"], (out / row["output"]).read_bytes()) for row in rows(out)}
    for seed, path in enumerate(inputs.rglob("*.*"), 10):
        picture(seed).save(path)
    commit, checked = OutputFolder.commit, []

    def commit_and_look(*arguments):
        row = commit(*arguments)
        claims = [(old[r["output"]], r["l2"], (out / r["output"]).read_bytes()) for r in rows(out)]
        checked.append(all((l2 == old_l2) == (data == old_data) for (old_l2, old_data), l2, data in claims))
        return row

    monkeypatch.setattr(OutputFolder, "commit", commit_and_look)
    attack(inputs)
    assert checked == [True] * 4


@pytest.mark.parametrize("loss", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_a_run_carries_on_from_its_results_without_its_ledger(loss, attack, inputs, out):
    attack(inputs)
    before = rows(out)
    for path in out.glob(".deepfool*"):
        loss(path)
    picture(5).save(inputs / "z.png")
    assert len(attack(inputs)) == 1 and rows(out)[:4] == before
    assert len(attack(inputs, overwrite=True)) == 5
    assert_complete(out, sorted(inputs.rglob("*.*")))


def test_a_label_that_was_corrected_is_noticed_without_the_ledger(attack, inputs, out, tmp_path):
    (table := tmp_path / "labels.csv").write_text("one.png,ant\nfour.png,bee\n")
    attack(inputs, labels=table)
    for path in out.glob(".deepfool*"):
        path.unlink()
    table.write_text("one.png,ant\nfour.png,cat\n")
    assert [(row["name"], row["label"]) for row in attack(inputs, labels=table)] == [("four.png", 2)]


def test_a_folder_that_is_rotated_away_ends_the_run(inputs, card, out, tmp_path):
    with start("attack", "--files-from", "-", "-o", out, "-m", card, "--print", "path", "-q") as run:
        print(inputs / "four.png", file=run.stdin, flush=True)
        run.stdout.readline()
        shutil.move(out, tmp_path / "yesterday")
        _, said = run.communicate(f"{inputs}/a/one.png\n", timeout=60)
    assert run.returncode == 74 and said.count("\n") == 1 and not out.exists()


def test_a_disk_without_flock_gets_one_clear_line(attack, inputs, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(WriteError, match="supports flock"):
        attack(inputs)


def test_the_page_is_written_through_links_and_devices(attack, inputs, out, tmp_path):
    attack(inputs)
    (tmp_path / "link.html").symlink_to("real.html")
    deepfool("report", out, "--html", tmp_path / "link.html")
    assert (tmp_path / "link.html").is_symlink()
    (tmp_path / "device").symlink_to("/dev/stdout")
    for name in ("-", "device"):
        assert process("report", out, "--html", name, cwd=tmp_path).stdout == (tmp_path / "real.html").read_text()


def test_a_closed_stdout_is_one_line_and_only_if_it_is_needed(attack, inputs, out):
    attack(inputs)
    for extra, code, lines in (([], 74, 1), (["-q"], 0, 0)):
        command = ["bash", "-c", '"$@" >&-', "bash", *DEEPFOOL, "report", out, *extra]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (code, lines)


def test_a_run_that_fails_leaves_no_thread_behind(attack, tmp_path, monkeypatch):
    def commit(*arguments):
        raise WriteError("full")

    monkeypatch.setattr(OutputFolder, "commit", commit)
    before = set(threading.enumerate())
    with pytest.raises(WriteError):
        attack(write_pictures(tmp_path / "in", [f"{n}.png" for n in range(40)]), batch_size=1)
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
