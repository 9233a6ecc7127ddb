"""The labels that a data set brings are used, or refused with the cause."""

import numpy as np
import pytest
from containers import LABELS, MEMBERS, NAMES, PIXELS, write_shards, write_table, write_tar
from support import deepfool, piped, rows

from deepfool_cli import load_model
from deepfool_cli.data.find import Finder
from deepfool_cli.data.listing import Listing
from deepfool_cli.errors import UsageError

pytestmark = pytest.mark.quick

FILES, OTHERS, IDS = list(MEMBERS.values()), LABELS[::-1], np.arange(20)


def labels_in(path):
    return [item.label for item in Listing(Finder().named([str(path)]), False, None, None)]


def saved(form, arrays, folder):
    if form == "npz":
        np.savez(folder / "d.npz", **{"test_images": PIXELS} | arrays)
    else:
        write_table(folder / "d.parquet", FILES, **{name: values.tolist() for name, values in arrays.items()})
    return folder / f"d.{form}"


@pytest.mark.parametrize("form", ["npz", "parquet"])
@pytest.mark.parametrize(
    "arrays",
    [
        {"labels": LABELS, "test_preds": OTHERS},
        {"label": LABELS, "test_id": IDS, "image_id": IDS},
        {"y_pred": OTHERS, "y_true": LABELS},
        {"label_id": LABELS, "label_name": np.array(NAMES)[OTHERS]},
        {"Label": LABELS.astype("float32"), "ids": IDS},
        {"labels": LABELS, "labels_coarse": OTHERS, "target": OTHERS},
        {"fine_label": LABELS, "coarse_label": OTHERS},
    ],
    ids=" ".join,
)
def test_the_labels_are_told_from_what_lies_beside_them(arrays, form, tmp_path):
    assert labels_in(saved(form, arrays, tmp_path)) == LABELS.tolist()


@pytest.mark.parametrize(
    "arrays",
    [
        {"y": np.eye(5)[LABELS]},
        {"y": LABELS[None]},
        {"y_train": OTHERS, "y_test": LABELS},
        {"arr_1": LABELS, "ids": IDS},
        {"labels": np.array(NAMES), "y": LABELS},
        {"labels": OTHERS, "test_labels": LABELS},
        {"y": OTHERS, "y_test": LABELS},
        {"gt": LABELS, "class_ids": np.arange(5)},
    ],
)
def test_an_array_of_labels_may_have_any_usual_shape_or_name(arrays, tmp_path):
    assert labels_in(saved("npz", arrays, tmp_path)) == LABELS.tolist()


@pytest.mark.parametrize("name", ["test_preds", "ids", "y_train"])
def test_other_numbers_are_never_the_labels_and_a_warning_names_them(name, tmp_path, caplog):
    assert labels_in(saved("npz", {name: LABELS}, tmp_path)) == [None] * 20 and name in caplog.text


@pytest.mark.parametrize(
    ("form", "arrays", "cause"),
    [
        ("npz", {"labels": LABELS % 2 * 2 - 1}, "label -1, but classes count from 0"),
        ("parquet", {"labels": LABELS % 2 * 2 - 1}, "label -1, but classes count from 0"),
        ("npz", {"labels": LABELS[1:]}, "its shape is 19 for 20 images"),
        ("npz", {"true_labels": LABELS[1:], "camera": OTHERS}, "its shape is 19"),
        ("npz", {"true_label": LABELS, "target_class": OTHERS}, "may be the labels"),
        ("npz", {"labels": LABELS / 4}, "it has 0.25"),
        ("npz", {"labels": np.ones((20, 5))}, "one class for each image"),
        ("parquet", {"labels": np.ones((20, 2), int)}, r"it has \[1, 1\]"),
        ("npz", {"labels": np.array(NAMES, object)[LABELS]}, "pickled"),
        ("npz", {"fine": LABELS, "coarse": LABELS}, "may be the labels.*--labels"),
        ("parquet", {"class": LABELS, "target": OTHERS}, "may be the labels.*--labels"),
    ],
)
def test_unclear_labels_are_refused_unless_a_table_stands_in(form, arrays, cause, tmp_path):
    path = saved(form, arrays, tmp_path)
    with pytest.raises(UsageError, match=cause):
        labels_in(path)
    (table := tmp_path / "labels.csv").write_text("path,label\n" + "".join(f"{path}#{n},cat\n" for n in IDS))
    assert [item.label for item in Listing(Finder().named([str(path)]), False, str(table), None)] == ["cat"] * 20


def test_a_name_counts_for_what_it_says_about_these_images(tmp_path, caplog):
    np.savez(tmp_path / "d.npz", x_adv=PIXELS, y_adv=LABELS, x=PIXELS, y=OTHERS, y_test=IDS)
    assert labels_in(f"{tmp_path}/d.npz:x_adv") == LABELS.tolist() == labels_in(f"{tmp_path}/d.npz:x")[::-1]
    write_table(tmp_path / "d.parquet", FILES, NAMES, species=LABELS, x=IDS, y=OTHERS)
    assert labels_in(tmp_path / "d.parquet") == [NAMES[n] for n in LABELS]
    write_table(tmp_path / "d.parquet", FILES, digit=LABELS)
    assert labels_in(tmp_path / "d.parquet") == [None] * 20 and "digit" in caplog.text


@pytest.mark.parametrize("names", [["tumor", "without tumor"], ["with tumor", "without tumor"], ["sick", "well"]])
def test_an_order_that_the_names_do_not_confirm_must_be_asked_for(names, attack, tmp_path):
    card = tmp_path / "two.toml"
    card.write_text(
        'architecture = "support:tiny"\narguments.classes = 2\nresize = 16\nclasses = ["no tumor", "tumor"]'
    )
    write_table(tmp_path / "d.parquet", FILES[:2], names, label=[0, 1])
    with pytest.raises(UsageError, match="--classes indices"):
        attack(tmp_path / "d.parquet", model=card)
    assert [row["label"] for row in attack(tmp_path / "d.parquet", model=card, classes="indices")] == [0, 1]


def test_hidden_labels_are_none_and_names_stay_names(tmp_path):
    assert labels_in(saved("npz", {"y": 0 * LABELS - 1}, tmp_path)) == [None] * 20
    assert labels_in(saved("npz", {"y": np.array(NAMES, "S")[LABELS]}, tmp_path)) == [NAMES[n] for n in LABELS]
    write_table(tmp_path / "d.parquet", FILES[:2], NAMES, animal=[-1, 3])
    assert labels_in(tmp_path / "d.parquet") == [None, "dog"]


def test_webdatasets_labels_are_used_and_the_opening_lines_name_each_source(card, tmp_path, out):
    write_tar(tmp_path / "w.tar", {"a.cls": b"3\n", "a.png": FILES[0], "b.png": FILES[1], "b.cls": b"1"})
    np.savez(tmp_path / "d.npz", x=PIXELS[:1], digits=[4])
    said = deepfool("attack", tmp_path / "w.tar", tmp_path / "d.npz", "-o", out, "-m", card).stderr.splitlines()
    assert [row["label"] for row in rows(out)] == ["3", "1", "4"]
    assert said[1:3] == ["the labels come from the .cls files", "the labels come from the array digits"]


@pytest.mark.parametrize("second_crane", ["crane", "crane2"])
def test_imagenets_parquet_goes_by_index_while_its_names_agree(second_crane, tmp_path):
    from timm.data import ImageNetInfo

    classifier, path = load_model("resnet18"), tmp_path / "d.parquet"
    names = list(map(ImageNetInfo().index_to_description, range(1000)))  # WordNet's, as in "tench, Tinca tinca"
    names[134], names[517] = "crane", second_crane
    write_table(path, FILES[:5], names, label=[0, 134, 517, 474, 638])
    assert list(map(classifier.classes.find, labels_in(path))) == [0, 134, 517, 474, 638]
    write_table(path, FILES[:1], sorted(names), label=[sorted(names).index(names[0])])
    with pytest.raises(UsageError, match="matches none"):
        classifier.classes.find(*labels_in(path))


@pytest.mark.parametrize("has_names", [True, False])
def test_shards_from_a_pipe_get_the_labels_that_they_get_from_a_file(has_names, card, tmp_path):
    if not has_names:
        (card := tmp_path / "bare.toml").write_text('architecture = "support:tiny"\nresize = 16')
    folder = write_shards(tmp_path / "set", 2, FILES[::5], LABELS[::5], ["ant", "bee", "cat", "dogs", "eel"])
    (tmp_path / "list").write_text(listed := "".join(f"{path}\n" for path in sorted(folder.rglob("*.parquet"))))
    deepfool("attack", "--files-from", tmp_path / "list", "-o", tmp_path / "file", "-m", card, "--batch-size", 1)
    with piped(listed) as pipe:
        deepfool("attack", "--files-from", pipe, "-o", tmp_path / "pipe", "-m", card, "--batch-size", 1)
    assert rows(tmp_path / "pipe") == rows(tmp_path / "file") and rows(tmp_path / "pipe")[3]["label"] == "3"
