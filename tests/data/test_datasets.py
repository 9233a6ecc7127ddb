import zipfile

import numpy as np
import pytest
from containers import LABELS, MEMBERS, NAMES, PIXELS, png, write_table, write_tar, write_zip
from support import deepfool, files, rows

from deepfool_cli.errors import UsageError

pytestmark = pytest.mark.quick


def write_parquet(path, column="label"):
    """With the classes in another order than the model's."""
    write_table(path, MEMBERS.values(), NAMES[::-1], **{column: 4 - LABELS})


FORMS = {
    "d.zip": write_zip,
    "d.tar.gz": write_tar,
    "d.parquet": write_parquet,
    "d.npz": lambda path: np.savez_compressed(path, images=PIXELS, labels=LABELS, ids=np.arange(20)),
    "first.npz": lambda path: np.savez(
        path, x=np.asfortranarray(PIXELS.transpose(0, 3, 1, 2) / 255), y=LABELS[:, None]
    ),
    "keras.npz:x_test": lambda path: np.savez(
        str(path)[:-7], x_train=PIXELS[::-1], y_train=LABELS[::-1], x_test=PIXELS, y_test=LABELS
    ),
}


def facts(found):
    return [(row["label"], row["status"], row["l2"]) for row in found]


@pytest.mark.parametrize("name", FORMS)
def test_a_data_set_gives_its_folders_results_and_resumes_shards_and_moves(name, attack, tmp_path, out):
    write_zip(tmp_path / "folder.zip")
    zipfile.ZipFile(tmp_path / "folder.zip").extractall(tmp_path / "folder")
    attack(tmp_path / "folder", labels="folders", output=tmp_path / "expected", batch_size=1)
    (tmp_path / "here").mkdir()
    FORMS[name](tmp_path / "here" / name)
    options = {"labels": "folders" if name.endswith(("zip", "gz")) else None, "batch_size": 1}
    assert sum(len(attack(tmp_path / "here" / name, shard=shard, **options)) for shard in ("0/2", "1/2")) == 20
    assert facts(rows(out)) == facts(rows(tmp_path / "expected"))
    assert rows(out)[5]["input"] == f"{tmp_path}/here/{name}#{'bee/05.png' if options['labels'] else 5}"
    (tmp_path / "here").rename(tmp_path / "there")
    assert attack(tmp_path / "there" / name, **options) == [] and len(rows(out)) == 20


def test_a_data_set_is_sampled_verified_and_pictured(card, tmp_path, out):
    np.save(tmp_path / "d.npy", PIXELS)
    for limit, said in ((5, "5 fooled"), (5, "5 already done")):
        assert said in deepfool("attack", tmp_path / "d.npy", "-o", out, "-m", card, "--limit", limit).stderr
    assert [int(row["name"]) // 4 for row in rows(out)] == [0, 1, 2, 3, 4]
    assert "5 of 5" in deepfool("verify", out, "-m", card).stderr
    page = deepfool("report", out, "--html", "-").stdout
    assert page.count("data:image/webp") == 10
    np.save(tmp_path / "d.npy", 255 - PIXELS)
    assert "one of the two has changed" in deepfool("verify", out, "-m", card, code=1).stdout


@pytest.mark.parametrize("write", [write_zip, write_tar])
def test_a_members_name_stays_inside_and_the_limits_hold(write, attack, tmp_path, out):
    one, path = MEMBERS["ant/00.png"], tmp_path / ("d.zip" if write is write_zip else "d.tgz")
    thin = png(np.zeros((1, 200, 3), np.uint8))
    write(
        path,
        {"../../up.png": one, f"{tmp_path}/root.png": one, "a\\..\\..\\b.png": one, "thin.png": thin, "x.txt": b""},
    )
    messages = {row["name"].rpartition("/")[2]: row["message"] for row in attack(path)}
    assert "100:1" in messages.pop("thin.png") and messages == dict.fromkeys(["up.png", "root.png", "b.png"])
    assert len(files(out)) == 5 and {found.name for found in tmp_path.iterdir()} == {"out", path.name}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": PIXELS.astype(np.float32)}, r"must lie in \[0, 1\]"),
        ({"x": PIXELS.astype(np.int64)}, "range is unknown"),
        ({"x": PIXELS[0]}, "one image or many"),
        ({"x": PIXELS[:, :3, :, :]}, "first or last"),
        ({"x": PIXELS.reshape(20, -1)}, "20 x 1440"),
        ({"x": np.array([{}], object)}, "pickled"),
        ({"a": PIXELS, "b": PIXELS}, r"name the images, as in .*d.npz:a"),
        ({}, "holds no arrays$"),
        ({"x": np.array([])}, "holds no images"),
    ],
)
def test_an_unclear_array_is_refused_with_the_cause(arrays, cause, attack, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(UsageError, match=cause):
        attack(tmp_path / "d.npz")
