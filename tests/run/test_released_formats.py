"""Stored runs keep opening: format 1 as its release wrote it, and folders from before a new setting or column."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, TINY_CARD, deepfool, environment, files, rows, write_pictures

from deepfool_cli import results
from deepfool_cli.run.folder import OutputFolder
from deepfool_cli.run.inputs import Shard

FORMAT_1 = "cd4dca0"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A project that the release attacked, with fooled, misclassified and error rows, and its command line."""
    code, project = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("project")
    archive = subprocess.run(["git", "archive", FORMAT_1, "deepfool_cli"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    write_pictures(project / "in", [f"{name}/{n}.png" for name in ("ant", "bee", "cat", "dog", "eel") for n in "12"])
    (project / "in/ant/empty.png").touch()
    (project / "tiny.toml").write_text(TINY_CARD)
    command = ["attack", project / "in", "-m", project / "tiny.toml", "--labels", "folders", "-o"]
    subprocess.run([sys.executable, "-m", "deepfool_cli", *command, project / "out"], cwd=code, env=environment())
    assert json.loads((project / "out/run.json").read_text())["format_version"] == 1
    assert {row["status"] for row in rows(project / "out")} == {"fooled", "misclassified", "error"}
    return project, command


def images(folder):
    return {name: (folder / name).read_bytes() for name in files(folder) if name.endswith(".png")}


def assert_kept(old, new):
    assert [dict(list(row.items())[:18]) for row in rows(new)] == rows(old)
    assert images(new) == images(old) and not (new / ".deepfool").exists()
    assert json.loads((new / "run.json").read_text())["format_version"] == 2


def test_format_1_verifies_reports_and_resumes(released, out):
    project, command = released
    shutil.copytree(project / "out", out)
    fooled = sum(row["status"] == "fooled" for row in rows(out))
    assert f"{fooled} of {fooled}" in deepfool("verify", out, "-m", project / "tiny.toml").stderr
    assert json.loads(deepfool("report", out, "--json").stdout)["runs"][0]["counts"]["fooled"] == fooled
    assert (out / ".deepfool").exists()  # reading changes nothing
    assert "1 error, 10 already done" in deepfool(*command, out, code=1).stderr
    assert_kept(project / "out", out)
    assert "1 error, 10 already done" in deepfool(*command, out, code=1).stderr


def test_a_migration_that_is_killed_at_any_step_loses_nothing(released, attack, tmp_path):
    project, _ = released
    for step in itertools.count():
        out = shutil.copytree(project / "out", tmp_path / str(step))
        if not (child := os.fork()):
            changes = itertools.count()
            events = ("os.rename", "os.remove", "os.rmdir")
            sys.addaudithook(lambda event, _, c=changes, s=step, e=events: event in e and next(c) == s and os._exit(9))
            try:
                OutputFolder(str(out), Shard()).__enter__()
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        redone = attack(project / "in", output=out, model=project / "tiny.toml", labels="folders")
        assert [row["status"] for row in redone] == ["error"]
        assert_kept(project / "out", out)
        if not killed:
            break
    assert step >= 4


def test_a_run_from_before_a_setting_and_a_column_resumes(attack, inputs, out, monkeypatch):
    attack(inputs)
    before, manifest = rows(out), json.loads((out / "run.json").read_text())
    del manifest["settings"]["quality"]
    (out / "run.json").write_text(json.dumps(manifest))
    ledger = out / ".deepfool-ledger.jsonl"
    ledger.write_text(ledger.read_text().replace('{"input"', '{"from_a_later_release": 1, "input"'))
    monkeypatch.setitem(results.COLUMNS, "new", float)
    assert results.StoredRun.read(str(out)).rows[0]["new"] is None
    assert attack(inputs) == []
    assert rows(out) == [row | {"new": ""} for row in before]
