"""A model is known by its content, and an input by its relative path and content."""

import json
import os
import shutil

import pytest
import torch
from support import TINY_CARD, assert_complete, batch, deepfool, environment, picture, rows, srun, tiny, write_pictures

from deepfool_cli import load_model
from deepfool_cli.errors import UsageError

OWN_WEIGHTS = """
import pathlib, support, torch
import settings

def net():
    model = support.tiny()
    model.load_state_dict(torch.load(pathlib.Path(__file__).with_name("w.pt")))
    return support.Wrapped(model, before=settings.before)
"""


def project(folder, before="x"):
    folder.mkdir()
    (folder / "code.py").write_text(OWN_WEIGHTS)
    (folder / "settings.py").write_text(f"def before(x): return {before}")
    (folder / "card.toml").write_text(TINY_CARD.replace("support:tiny", "code.py:net"))
    torch.save(tiny().state_dict(), folder / "w.pt")
    return folder / "card.toml"


def retrain(card):
    torch.save({key: -value for key, value in tiny().state_dict().items()}, card.with_name("w.pt"))


def test_code_that_loads_retrained_weights_is_not_already_done(attack, inputs, tmp_path):
    attack(inputs, model=(card := project(tmp_path / "p")))
    assert attack(inputs, model=card) == []
    retrain(card)
    with pytest.raises(UsageError, match="other weights"):
        attack(inputs, model=card)


def test_an_edit_to_an_imported_module_is_another_model(attack, inputs, tmp_path, out):
    attack(inputs, model=(card := project(tmp_path / "p")))
    card.with_name("settings.py").write_text("def before(x): return -x")
    with pytest.raises(UsageError, match="other logits"):
        attack(write_pictures(inputs, ["new.png"]), model=card)
    assert len(rows(out)) == 4


def test_verify_judges_a_copied_project_by_its_content(attack, inputs, tmp_path, out):
    attack(inputs, model=project(tmp_path / "p"))
    copy = shutil.copytree(tmp_path / "p", tmp_path / "copy") / "card.toml"
    assert "4 of 4 fooled rows hold" in deepfool("verify", out, "-m", copy).stderr
    retrain(copy)
    assert "differs from the run's" in deepfool("verify", out, "-m", copy, code=2).stderr


def test_two_cards_each_get_their_own_module_of_one_name(tmp_path):
    first, second = load_model(project(tmp_path / "a")), load_model(project(tmp_path / "b", before="0 * x"))
    assert first.module(batch(2) / 255).diff(dim=0).any() and not second.module(batch(2) / 255).diff(dim=0).any()


def test_a_run_and_its_report_name_the_checkpoint_the_preprocessing_and_the_device(inputs, card, tmp_path, out):
    torch.save(tiny().state_dict(), tmp_path / "best.pt")
    opening = deepfool("attack", inputs, "-o", out, "-m", card, "--weights", tmp_path / "best.pt", "--device", "cpu")
    title = f"best.pt ({json.loads((out / 'run.json').read_text())['model']['weights_file_sha256'][:8]})"
    assert all(words in opening.stderr.splitlines()[0] for words in (title, "resize 20", "std [0.2, 0.25", "on cpu"))
    assert title in deepfool("report", out).stdout


def test_only_a_process_that_the_launcher_started_is_a_shard(inputs, card, tmp_path):
    inherited = environment(RANK="0", WORLD_SIZE="8", LOCAL_RANK="0", LOCAL_WORLD_SIZE="8", TORCHELASTIC_RUN_ID="job")
    inherited |= {"SLURM_TASK_PID": "1", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "0"}
    assert "4 fooled" in deepfool("attack", inputs, "-o", tmp_path / "all", "-m", card, env=inherited).stderr
    said = srun(1, 2, "attack", inputs, "-o", tmp_path / "half", "-m", card).stderr
    assert f"shard 1/2: {len(rows(tmp_path / 'half'))} of 4" in said


def test_run_folders_are_passed_over_unless_named(attack, inputs):
    attack(inputs, output=inputs / "first")
    assert len(attack(inputs, output=inputs / "second")) == 4
    assert len(attack(inputs / "first", output=inputs / "third")) == 4


@pytest.mark.parametrize("relocate", [shutil.move, lambda a, b: shutil.copytree(a, b, copy_function=shutil.copy)])
def test_a_moved_or_copied_project_is_already_done(relocate, attack, tmp_path):
    def run(root):
        return attack(root / "in", output=root / "out", model=root / "card.toml", labels=root / "labels.csv")

    old, new = project(tmp_path / "old").parent, tmp_path / "new"
    write_pictures(old / "in", ["a/1.png", "b/1.png", "c.png"])
    (old / "labels.csv").write_text("c.png,ant")
    assert len(run(old)) == 3
    relocate(old, new)
    assert run(new) == []
    assert_complete(new / "out", sorted((new / "in").rglob("*.png")))


def test_content_decides_rather_than_time_or_name(attack, inputs, tmp_path, out):
    attack(inputs)
    os.utime(inputs / "four.png", (0, 0))
    assert attack(inputs) == []
    (tmp_path / "other").mkdir()
    picture(9).save(tmp_path / "other/four.png")
    assert len(attack(tmp_path / "other")) == 1 and len(rows(out)) == 5


def test_a_real_folder_is_walked_once(attack, tmp_path):
    inputs = write_pictures(tmp_path / "in", [f"v{n}/x.png" for n in range(8)])
    (inputs / "latest").symlink_to("v3")
    for a in range(8):
        for b in range(8):
            (inputs / f"v{a}/to{b}").symlink_to(f"../v{b}")
    assert [row["name"] for row in attack(inputs)] == [f"v{n}/x.png" for n in range(8)]
    assert len(attack(inputs / "v0", inputs / "latest", output=tmp_path / "again")) == 8
