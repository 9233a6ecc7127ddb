"""A data set's rows are its present members, each once, and nothing is dropped in silence."""

import gzip
import io
import json
import pickle
import shutil
import tracemalloc
import zipfile

import numpy as np
import pyarrow.parquet
import pytest
from containers import LABELS, MEMBERS, NAMES, PIXELS, png, write_shards, write_table, write_tar, write_zip
from support import deepfool, files, picture, rows

from deepfool_cli.data.find import Finder
from deepfool_cli.errors import UsageError

pytestmark = pytest.mark.quick

FILES = list(MEMBERS.values())


def found_in(path):
    return list(Finder().named([str(path)]))


def test_a_folders_shards_are_read_and_all_else_is_named_even_when_quiet(card, tmp_path, out):
    folder = write_shards(tmp_path / "set", 3, FILES[:6], LABELS[:6])
    picture(99).save(folder / "banner.png")
    np.save(folder / "more.npy", PIXELS)
    pyarrow.parquet.write_table(pyarrow.table({"file_name": ["a.png"]}), folder / "metadata.parquet")
    for name in ("README.md", "scan.dcm"):
        (folder / name).write_text("text")
    write_zip(tmp_path / "d.zip", {"inner.tar": b"x", "notes.txt": b"x"})
    said = deepfool("attack", folder, tmp_path / "d.zip", "-o", out, "-m", card, "-q").stderr
    assert [row["label"] for row in rows(out)] == ["", *map(str, LABELS[:6])]
    assert all(name in said for name in ("more.npy", "metadata.parquet", "scan.dcm", "inner.tar", "banner.png"))
    assert "README" not in said and "notes" not in said


def test_renamed_shards_keep_their_rows_and_a_deleted_data_set_its_results(attack, tmp_path, out):
    np.save(tmp_path / "other.npy", PIXELS[18:])
    attack(tmp_path / "other.npy")
    (tmp_path / "other.npy").unlink()
    attack(folder := write_shards(tmp_path / "set", 3, FILES[:9], LABELS[:9]))
    for path in list(folder.rglob("*.parquet")):
        path.rename(str(path).replace("of-00003", "of-00004"))
    assert attack(folder) == []
    assert [row["input"].count("of-00004") for row in rows(out)] == [0] * 2 + [1] * 9


def test_a_member_that_has_left_takes_its_row_and_file_with_it(attack, tmp_path, out):
    np.savez(tmp_path / "d.npz", PIXELS[:8])
    write_zip(tmp_path / "d.zip", {"good.png": FILES[0], "bad.png": b"junk"})
    attack(tmp_path / "d.npz", tmp_path / "d.zip")
    np.savez(tmp_path / "d.npz", PIXELS[:3])
    write_zip(tmp_path / "d.zip", {"good.png": FILES[0]})
    assert attack(tmp_path / "d.npz", tmp_path / "d.zip") == []
    assert [row["status"] for row in rows(out)] == ["fooled"] * 4 and len(files(out)) == 6


def test_shards_that_are_split_anew_lose_their_rows_but_not_those_that_are_done_in_turn(attack, tmp_path, out):
    folder = write_shards(tmp_path / "set", 3, FILES[:6], LABELS[:6])
    for shard in sorted(folder.rglob("*.parquet")):
        attack(shard)
        shard.unlink()
    assert len(rows(out)) == 6
    attack(write_shards(folder, 1, FILES[:1], LABELS[:1]))
    assert len(rows(out)) == 1


def test_no_stale_row_hides_outside_a_sample_or_behind_another_spelling(card, tmp_path, out):
    np.savez(path := tmp_path / "d.npz", x=PIXELS[:6])
    deepfool("attack", path, "-o", out, "-m", card)
    np.savez(path, x=PIXELS[[0, 1, 12, 13, 14, 15]])
    deepfool("attack", f"{path}#5", "-o", out, "-m", card)
    assert [row["input"][-1] for row in rows(out)] == ["0", "1", "5"]
    np.savez(path, x=PIXELS[[0, 1, 12, 13, 14, 15]], more=PIXELS)
    deepfool("attack", f"{path}:x", "-o", out, "-m", card)
    assert len(rows(out)) == 6 and "6 of 6" in deepfool("verify", out, "-m", card).stderr


def write_form(form, items, place, rng):
    """`items` are pairs of pixels and a class, by name."""
    members = {f"{NAMES[label]}/{name}.png": png(pixels) for name, (pixels, label) in items.items()}
    pixels, labels = zip(*items.values(), strict=True)
    if form == "folder":
        shutil.rmtree(place, ignore_errors=True)
        write_zip(packed := io.BytesIO(), members)
        zipfile.ZipFile(packed).extractall(place)
    elif form == "shards":
        write_shards(place, rng.integers(1, 4), list(members.values()), labels)
    elif form == "d.npz":
        (np.savez, np.savez_compressed)[rng.integers(2)](place, images=np.stack(pixels), labels=labels)
    else:
        (write_zip if form == "d.zip" else write_tar)(place, members)


def change(items, rng):
    removed, renamed, copied = rng.choice(list(items), 3, replace=False)
    del items[removed]
    items[f"{renamed}r"], items[f"{copied}c"] = items.pop(renamed), items[copied]
    return {f"n{rng.integers(10**6)}": (PIXELS[rng.integers(10, 20)], rng.integers(5))} | items


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_every_form_gives_the_same_rows_and_a_resumed_run_those_of_a_fresh_one(seed, tmp_path):
    def evaluated(form, output):
        labels = ("--labels", "folders") * (form in ("folder", "d.zip", "d.tar"))
        command = ("evaluate", tmp_path / form, "-m", card, "-o", output, "--radius", "l2:0.5", *labels)
        (run,) = json.loads(deepfool(*command, "--json").stdout)["runs"]
        # A deleted file's result stays, by design. A member's does not.
        kept = [row for row in rows(output / "l2") if form != "folder" or Finder().at(row["input"]).exists]
        facts = sorted((row["label"], row["status"], round(float(row["clean_prob"]), 3)) for row in kept)
        return facts, run["inputs"], run["clean_accuracy"], run["robust_accuracy"]

    rng, forms = np.random.default_rng(seed), ("folder", "d.npz", "shards", "d.zip", "d.tar")
    (card := tmp_path / "c.toml").write_text(
        f'architecture = "support:linear"\nresize = [16, 16]\narguments = {{ seed = {seed} }}\nclasses = {NAMES}'
    )
    items = {f"m{n}": (PIXELS[n], rng.integers(5)) for n in range(10)}
    for step in range(3):
        items = change(items, rng)
        for form in forms:
            write_form(form, items, tmp_path / form, rng)
        fresh = evaluated(forms[rng.integers(5)], tmp_path / f"fresh {step}")
        assert fresh[1] == len(items) and len({status for _, status, _ in fresh[0]}) > 1
        assert [evaluated(form, tmp_path / f"resumed {form}") for form in forms] == [fresh] * 5


@pytest.mark.parametrize("name", ["d.tar", "d.tgz", "d.zip", "d.npz", "d.npy", "d.parquet"])
def test_a_container_cut_at_any_length_is_refused_unless_nothing_is_lost(name, tmp_path):
    small = PIXELS[:3, :4, :4]
    members, path = {f"{n}.png": png(pixels) for n, pixels in enumerate(small)}, tmp_path / name
    if name in ("d.npz", "d.npy"):
        (np.savez if name == "d.npz" else np.save)(path, small)
    elif name == "d.parquet":
        write_table(path, members.values())
    else:
        (write_zip if name == "d.zip" else write_tar)(path, members)
    whole = path.read_bytes()
    assert len(found_in(path)) == 3
    # A tar's last marker is followed by padding.
    needed = 3 * 1024 + 512 if name == "d.tar" else len(whole)
    for length in range(0, needed, 16 if name == "d.tar" else 3):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"cut short|is empty"):
            found_in(path)


@pytest.mark.parametrize("header", [bytes(512), b"x" * 512], ids=["zeroed", "garbled"])
def test_a_tar_with_a_damaged_header_is_refused(header, tmp_path):
    write_tar(path := tmp_path / "d.tar", {f"{n}.png": b"x" for n in range(4)})
    path.write_bytes(path.read_bytes()[:2048] + header + path.read_bytes()[2560:])
    with pytest.raises(UsageError, match=r"damaged.*byte 2048"):
        found_in(path)


def test_members_of_one_name_are_refused(tmp_path):
    write_tar(tmp_path / "d.tar", [("a.png", FILES[0]), ("./a.png", FILES[1])])
    with pytest.raises(UsageError, match=r"several members named a\.png"):
        found_in(tmp_path / "d.tar")


def test_a_zips_names_are_its_folders_however_they_were_written(tmp_path):
    write_zip(path := tmp_path / "d.zip", {"AAA/1.png": FILES[0], "cat\\": b"", "cat\\2.png": FILES[1]})
    path.write_bytes(path.read_bytes().replace(b"AAA/", "狗/".encode()))  # with no flag, as `zip -r` writes it
    assert [item.as_file for item in found_in(path)] == [f"{path}/cat/2.png", f"{path}/狗/1.png"]


def test_arrays_are_read_in_any_order_and_an_unused_one_never(tmp_path):
    np.savez(path := tmp_path / "d.npz", x=PIXELS, y=LABELS, features=np.zeros((2000, 1000), order="F"))
    tracemalloc.start()
    items = found_in(path)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 4e6 and items[0].member.open().labels.source == "the array y"
    assert all(np.array_equal(items[n].read(rounded=True), PIXELS[n]) for n in (17, 3, 19, 4))


def test_a_rerun_on_a_copy_unpacks_the_archive_a_fixed_number_of_times(attack, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    write_tar(tmp_path / "here/d.tgz", {name: data + bytes(200_000) for name, data in list(MEMBERS.items())[:8]})
    attack(tmp_path / "here/d.tgz")
    shutil.copytree(tmp_path / "here", tmp_path / "copy", copy_function=shutil.copy)
    rewinds, rewind = [], gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda reader: rewinds.append(rewind(reader)))
    assert attack(tmp_path / "copy/d.tgz") == [] and 0 < len(rewinds) <= 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t10k-images-idx3-ubyte", b"\0\0\x08\x03" + bytes(40), "an IDX file"),
        ("t10k-images-idx3-ubyte.gz", gzip.compress(b"\0\0\x08\x03"), "a gzip file"),
        ("test_batch", pickle.dumps({"data": PIXELS}, 2), "a CIFAR batch"),
    ],
    ids=["idx", "gzip", "cifar"],
)
def test_data_that_cannot_be_read_gets_its_true_cause(name, content, cause, attack, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert cause in attack(tmp_path / name)[0]["message"]


@pytest.mark.parametrize("cell", [{"path": "a/1.png"}, {"bytes": b"0123456789abcdef"}, "a/1.png"])
def test_a_table_with_no_images_is_refused_or_beside_pictures_named(cell, inputs, caplog):
    kind = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()}) if isinstance(cell, dict) else None
    pyarrow.parquet.write_table(pyarrow.table({"image": pyarrow.array([cell], kind)}), inputs / "side.parquet")
    assert len(found_in(inputs)) == 4 and "side.parquet" in caplog.text
    with pytest.raises(UsageError, match="only their paths"):
        found_in(inputs / "side.parquet")


def test_an_array_of_labels_is_no_table(attack, inputs, tmp_path):
    np.save(tmp_path / "y.npy", LABELS)
    with pytest.raises(UsageError, match=r"in one \.npz"):
        attack(inputs, labels=tmp_path / "y.npy")
