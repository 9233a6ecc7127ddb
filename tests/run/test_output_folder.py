import json
import os
import shutil

import numpy as np
import pytest
import torch
from support import TINY_CARD, assert_complete, deepfool, files, picture, rows, tiny, write_pictures

from deepfool_cli.errors import UsageError
from deepfool_cli.results.stored_run import StoredRun

pytestmark = pytest.mark.quick


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files(folder)}


def redone(found):
    return [os.path.basename(row["input"]) for row in found]


def test_the_output_mirrors_the_input_with_every_column(attack, inputs, out):
    attack(inputs)
    assert [row["output"] for row in rows(out)] == ["a/one.png", "a/two.png", "b/three.png", "four.png"]
    assert list(rows(out)[0])[:17] == [
        *("input", "output", "status", "l2", "iterations", "clean_class", "clean_name", "clean_prob", "adv_class"),
        *("adv_name", "adv_prob", "linf", "l2_model", "rho", "gradients", "label", "message"),
    ]
    assert [column for column, cell in rows(out)[0].items() if not cell] == [
        "label",
        "message",
        "searched",
        "gradient_check",
    ]
    manifest = json.loads((out / "run.json").read_text())
    assert (manifest["format_version"], manifest["settings"]["method"]) == (2, "fast")
    assert manifest["model"]["preprocessing"]["crop"] == [16, 16] and manifest["versions"]["torch"] == torch.__version__


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.threads
def test_the_same_command_twice_gives_the_same_bytes(batch_size, attack, tmp_path):
    inputs = write_pictures(tmp_path / "in", [f"{number}.png" for number in range(20)])
    for name in "ab":
        attack(inputs, output=tmp_path / name, batch_size=batch_size)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_npy_is_the_models_unrounded_input(attack, inputs, out):
    attack(inputs, format="npy")
    values = np.load(out / "four.npy")
    assert (values.shape, values.dtype) == ((16, 16, 3), np.float32)
    assert 0 <= values.min() < values.max() <= 1 and np.abs(values * 255 - np.round(values * 255)).max() > 0.01


def test_inputs_never_share_an_output(attack, tmp_path, out):
    attack(write_pictures(tmp_path / "in", ["Cat.webp", "cat.jpg", "cat.jpg.png", "dog.jpg"]))
    assert [row["output"] for row in rows(out)] == ["Cat.webp.png", "cat.jpg.png", "cat.jpg.png.png", "dog.png"]
    attack(write_pictures(tmp_path / "in", ["dog.bmp"]))
    assert [row["output"] for row in rows(out)][3:] == ["dog.bmp.png", "dog.png"]


def test_several_folders_keep_their_names(attack, inputs, out):
    attack(inputs / "b", inputs / "a/one.png", inputs / "b/three.png")
    assert [row["output"] for row in rows(out)] == ["b/three.png", "a/one.png"]


def test_an_output_folder_inside_the_input_is_not_read(attack, inputs):
    assert len(attack(inputs, output=inputs / "a/out")) == 4
    assert attack(inputs, output=inputs / "a/out") == []


def test_an_input_is_never_overwritten(attack, inputs):
    before = (inputs / "four.png").read_bytes()
    for _ in range(2):
        (row,) = attack(inputs / "four.png", output=inputs, overwrite=True)
    assert row["output"] == "four.png.png" and (inputs / "four.png").read_bytes() == before
    with pytest.raises(UsageError, match="both an input and the output"):
        attack(inputs, output=inputs)


def test_a_bad_file_gets_its_own_row(attack, inputs, out):
    (inputs / "cut.png").write_bytes((inputs / "four.png").read_bytes()[:900])
    (inputs / "empty.jpg").touch()
    (inputs / "text.jpg").write_text("not a picture")
    (inputs / "gone.png").symlink_to("nowhere")
    write_pictures(inputs, ["x" * 254])  # with its suffix, the output's name is too long
    attack(inputs)
    errors = {os.path.basename(row["input"])[:9]: row for row in rows(out) if row["status"] == "error"}
    reasons = {"cut.png": "truncated", "empty.jpg": "empty", "gone.png": "No such", "text.jpg": "not a JPEG"}
    assert len(rows(out)) == 9 and errors.keys() == {*reasons, "x" * 9}
    assert all(word in errors[name]["message"] and not errors[name]["l2"] for name, word in reasons.items())


def test_a_rerun_does_only_what_is_left(attack, inputs, out):
    (inputs / "broken.png").touch()
    attack(inputs)
    picture(7).save(inputs / "broken.png")
    picture(8).save(inputs / "a/new.png")
    picture(9, (50, 50)).save(inputs / "four.png")
    (out / "a/one.png").unlink()
    assert redone(attack(inputs)) == ["new.png", "one.png", "broken.png", "four.png"]
    assert_complete(out, sorted(inputs.rglob("*.*")))
    assert attack(inputs, batch_size=2) == []


def test_verbose_says_why_each_input_is_skipped_or_done_again(inputs, card, out):
    deepfool("attack", inputs, "-o", out, "-m", card)
    picture(9).save(inputs / "four.png")
    said = deepfool("attack", inputs, "-o", out, "-m", card, "-v").stderr
    assert "one.png: skipped, since its row still holds" in said
    assert "four.png: to do, since its content has changed" in said


def test_a_deleted_input_keeps_its_result_but_not_its_error(attack, inputs, out):
    (inputs / "broken.png").touch()
    attack(inputs)
    for name in ("broken.png", "four.png"):
        (inputs / name).unlink()
    attack(inputs)
    assert sorted(redone(rows(out))) == ["four.png", "one.png", "three.png", "two.jpg"]


def test_a_folder_that_cannot_be_listed_is_an_error_only_while_that_lasts(attack, inputs, out, monkeypatch):
    def scandir(path, real=os.scandir):
        if path == str(inputs / "b"):
            raise PermissionError
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)  # file modes would not stop root
        assert [row["message"] for row in attack(inputs)] == [None, None, "the folder cannot be listed", None]
    attack(inputs)
    assert_complete(out, sorted(inputs.rglob("*.*")))


def test_a_moved_folder_resumes_and_a_damaged_table_is_rewritten(attack, inputs, out, tmp_path):
    attack(inputs)
    before = contents(out)
    moved = shutil.copytree(out, tmp_path / "moved", copy_function=shutil.copy)
    (moved / "results.csv").write_bytes(before["results.csv"][:300])
    with open(moved / ".deepfool-ledger.jsonl", "a") as ledger:
        ledger.write('\n{"input": "/cut/short", "stamp": [1, ')
    assert attack(inputs, output=moved) == []
    assert contents(moved) == before


def test_other_settings_or_weights_are_refused_by_name(attack, inputs, out, tmp_path):
    weights, state = str(tmp_path / "w.pt"), tiny().state_dict()
    torch.save(state, weights)
    attack(inputs, weights=weights)
    before = contents(out)
    with pytest.raises(UsageError, match="--max-iter 50, not 9; --norm 2, not inf"):
        attack(inputs, weights=weights, norm="inf", max_iter=9)
    (tmp_path / "other.toml").write_text(TINY_CARD.replace("resize = 20", "resize = 18"))
    with pytest.raises(UsageError, match="other preprocessing"):
        attack(inputs, model=tmp_path / "other.toml")
    torch.save({key: value * 2 for key, value in state.items()}, weights)
    with pytest.raises(UsageError, match="other weights"):
        attack(inputs, weights=weights)
    assert contents(out) == before
    torch.save({"model": state}, weights)
    assert attack(inputs, weights=weights) == []


def test_files_that_we_did_not_write_are_never_replaced_or_removed(attack, inputs, out):
    write_pictures(out, ["four.png"], size=(9, 9))
    attack(inputs)
    write_pictures(out, ["a/one.png", "b/mine.png"], size=(9, 9))
    theirs = {name: (out / name).read_bytes() for name in ("four.png", "a/one.png", "b/mine.png")}
    assert len(attack(inputs, overwrite=True, format="jpeg")) == 4
    assert files(out) == {"results.csv", "run.json", *theirs, *(row["output"] for row in rows(out))}
    assert theirs.items() <= contents(out).items()


@pytest.mark.parametrize("name", ["results.csv", "run.json"])
def test_someone_elses_results_are_left_alone(name, attack, inputs, out):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(UsageError, match=name):
        attack(inputs, overwrite=True)
    assert os.listdir(out) == [name] and (out / name).read_text() == "mine"


def test_overwrite_removes_nothing_if_the_run_cannot_start(attack, inputs, out):
    attack(inputs)
    before = contents(out)
    with pytest.raises(UsageError):
        attack(inputs, overwrite=True, target="unicorn")
    assert contents(out) == before


def test_nothing_outside_the_folder_is_written_or_deleted(attack, inputs, out, tmp_path):
    attack(inputs)
    outside = shutil.move(out / "a", tmp_path / "outside")
    (out / "a").symlink_to(outside)
    shutil.copy(out / "four.png", tmp_path / "copy.png")
    ledger = out / ".deepfool-ledger.jsonl"
    ledger.write_text(ledger.read_text().replace('"output": "four.png"', '"output": "../copy.png"'))
    assert [row["status"] for row in attack(inputs, overwrite=True)] == ["error", "error", "fooled", "fooled"]
    assert sorted(os.listdir(outside)) == ["one.png", "two.png"] and (tmp_path / "copy.png").exists()


def test_names_stay_text(attack, tmp_path, out):
    names = ["=1+1.png", 'a,"b"\n.png', "c\r.png", "d\\xe9.png", os.fsdecode(b"e\xe9.png")]
    classes = ["=A1", "+x", "-y", "@z", "'=quoted"]
    (tmp_path / "c.toml").write_text(TINY_CARD.replace('["ant", "bee", "cat", "dog", "eel"]', json.dumps(classes)))
    attack(write_pictures(tmp_path / "in", names), model=tmp_path / "c.toml")
    assert not [cell for row in rows(out) for cell in row.values() if cell.startswith(("=", "+", "-", "@"))]
    assert rows(out)[1]["input"].endswith(names[1]) and (out / rows(out)[0]["output"]).exists()
    for row, name in zip(StoredRun.read(str(out)).rows, names, strict=True):
        assert row.input == str(tmp_path / "in" / name) and (out / row.output).exists()
        assert (row.clean_name, row.adv_name) == (classes[row.clean_class], classes[row.adv_class])


def test_shards_split_the_inputs_and_resume_with_another_count(attack, tmp_path, out):
    inputs = write_pictures(tmp_path / "in", [f"{number:02}.png" for number in range(40)])
    shares = [attack(inputs, shard=shard) for shard in ("0/3", "2/3", "1/2", "0/2")]
    assert len(shares[0]) > 2 and sum(map(len, shares)) == 40
    assert_complete(out, sorted(inputs.iterdir()))
    assert sum(len(attack(inputs, shard=shard, overwrite=True, refine=1)) for shard in ("1/2", "0/2")) == 40
    assert_complete(out, sorted(inputs.iterdir()))
