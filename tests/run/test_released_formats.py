"""Stored runs keep opening. `released/` is a project that format 1 (cd4dca0) and format 2 (dde8e09) ran in."""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import deepfool, files, rows, write_pictures

from deepfool_cli.machine import Shard
from deepfool_cli.run.folder import OutputFolder

pytestmark = pytest.mark.quick

THEN = 1e9  # the time of its inputs, which git does not keep


def copy_of_the_project(place, seen_at=None):
    """As if it had been made at `seen_at`, or else where it now lies."""
    shutil.copytree(Path(__file__).with_name("released"), place)
    for path in place.rglob("*"):
        if path.suffix in (".csv", ".json", ".jsonl"):
            path.write_text(path.read_text().replace("/project", str(seen_at or place)))
        os.utime(path, (THEN, THEN))
    return place


@pytest.fixture
def project(tmp_path):
    return copy_of_the_project(tmp_path / "project")


def images(folder):
    return {name: (folder / name).read_bytes() for name in files(folder) if name.endswith(".png")}


def assert_kept(old, new):
    assert [{column: row[column] for column in rows(old)[0]} for row in rows(new)] == rows(old)
    assert images(new) == images(old) and not (new / ".deepfool").exists()
    assert json.loads((new / "run.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_an_attack_verifies_reports_and_resumes(name, project, out):
    shutil.copytree(project / name, out)
    before = files(out)
    assert "1 of 1" in deepfool("verify", out, "-m", project / "net.toml").stderr
    counts = json.loads(deepfool("report", out, "--json").stdout)["runs"][0]["counts"]
    assert counts == {"fooled": 1, "not_fooled": 0, "misclassified": 5, "error": 1}
    assert files(out) == before  # reading changes nothing
    command = ("attack", project / "in", "-m", project / "net.toml", "--labels", "folders", "-o", out)
    for _ in range(2):
        assert "1 error, 6 already done" in deepfool(*command, code=1).stderr
        assert_kept(project / name, out)
    write_pictures(project / "in", ["cat/3.png"])
    assert "6 already done" in deepfool(*command, code=1).stderr and len(rows(out)) == 8


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_a_project_that_has_moved_since_is_already_done(name, attack, tmp_path):
    project = copy_of_the_project(tmp_path / "here", seen_at=tmp_path / "gone")
    redone = attack(project / "in", output=project / name, model=project / "net.toml", labels="folders")
    assert [row["status"] for row in redone] == ["error"] and len(rows(project / name)) == 7


def test_an_evaluation_of_floats_verifies_is_pictured_and_resumes(project):
    out, card = project / "evaluated", project / "net.toml"
    assert "3 of 3" in deepfool("verify", out, "-m", card).stderr
    assert deepfool("report", out, "--html", "-").stdout.count("data:image/webp") == 6
    said = deepfool("evaluate", project / "set.npz", "-m", card, "--radius", "l2:0.5", "-o", out).stderr
    assert "3 already done" in said


@pytest.mark.parametrize("name", ["format1", "format2"])
@pytest.mark.parametrize("mistake", ["--max-iter 7", "--std 0.7", "--classes absent.txt", "--overwrite --target zebra"])
def test_a_refused_command_leaves_the_folder_as_it_was(name, mistake, tmp_path):
    def state():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.suffix != ".lock"}

    project = copy_of_the_project(tmp_path / "here", seen_at=tmp_path / "gone")
    out = project / name
    before = state()
    command = ("attack", project / "in", "-m", project / "net.toml", "--labels", "folders", "-o", out)
    deepfool(*command, *mistake.split(), code=2)
    assert state() == before


def test_a_migration_that_is_killed_at_any_step_loses_nothing(project, attack, tmp_path):
    for step in itertools.count():
        out = shutil.copytree(project / "format1", tmp_path / str(step))
        if not (child := os.fork()):
            changes = itertools.count()
            events = ("os.rename", "os.remove", "os.rmdir")
            sys.addaudithook(lambda event, _, c=changes, s=step, e=events: event in e and next(c) == s and os._exit(9))
            try:
                OutputFolder(str(out), Shard()).__enter__().accept()
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        redone = attack(project / "in", output=out, model=project / "net.toml", labels="folders")
        assert [row["status"] for row in redone] == ["error"]
        assert_kept(project / "format1", out)
        if not killed:
            break
    assert step >= 4


def test_a_run_from_before_a_setting_and_a_column_resumes(attack, inputs, out):
    attack(inputs)
    before, manifest = rows(out), json.loads((out / "run.json").read_text())
    del manifest["settings"]["quality"]
    (out / "run.json").write_text(json.dumps(manifest))
    ledger, table = out / ".deepfool-ledger.jsonl", out / "results.csv"
    entries = [json.loads(line) | {"from_a_later_release": 1} for line in ledger.read_text().splitlines()]
    older = [entry | {"line": entry["line"][:-2] + "\n", "columns": entry["columns"] - 1} for entry in entries]
    ledger.write_text("\n".join(map(json.dumps, older)))
    table.write_text("".join(line.rpartition(",")[0] + "\n" for line in table.read_text().splitlines()))
    assert "4 images" in deepfool("report", out).stdout
    assert attack(inputs) == [] and rows(out) == before
