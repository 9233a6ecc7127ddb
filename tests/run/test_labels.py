import pytest
from support import deepfool, rows, write_pictures
from torchvision.datasets import ImageFolder

from deepfool_cli.errors import UsageError

pytestmark = pytest.mark.quick

CLEAN = "path,label\na/one.png,bee\na/two.jpg,dog\nb/three.png,ant\nfour.png,eel\n"
AS_PEOPLE_SAVE_IT = {
    "clean": CLEAN,
    "no heading": CLEAN.partition("\n")[2],
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "Windows": "\ufeff" + CLEAN.replace("/", "\\").replace("\n", "\r\n"),
    "title and empty rows": "My labels, March\n\n" + CLEAN.replace("\n", "\n,\n\n"),
    "indices": CLEAN.replace("bee", "1.0").replace("dog", "3"),
    "bare names": CLEAN.replace("a/", "").replace("b/", "./"),
    "relative to the table": CLEAN.replace("\n", "\nin/", 4),
    "other columns": ",Class,note,File Name\n0,bee,,one.png\n1,dog,x,two.jpg\n2,ant,,three.png\n3,eel,,four.png",
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_table_gives_the_same_labels_however_it_was_saved(form, attack, inputs, tmp_path):
    (tmp_path / "labels.csv").write_bytes(AS_PEOPLE_SAVE_IT[form].encode())
    found = attack(inputs, labels=tmp_path / "labels.csv")
    assert [row["label"] for row in found] == [1, 3, 0, 4]
    for row in found:
        wrong = row["label"] != row["clean_class"]
        assert (row["status"], row["output"] is None) == ("misclassified" if wrong else "fooled", wrong)


@pytest.mark.parametrize(
    ("table", "fault"),
    [
        (CLEAN.replace("bee", "wasp").encode(), "'wasp' matches none"),
        (CLEAN.replace("bee", "").encode(), "line 2: a/one.png has no label"),
        ((CLEAN + "four.png,ant").encode(), "lines 5 and 6"),
        (b"one.png,ant", "could be .*a/one.png or .*b/one.png"),
        (b"other.png,ant", "no path in .* matches an input"),
        (b"just some words", "no rows of the form path,label"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_an_unclear_table_is_named_before_work_starts(table, fault, attack, inputs, tmp_path, out):
    write_pictures(inputs, ["b/one.png"])
    (tmp_path / "labels.csv").write_bytes(table)
    with pytest.raises(UsageError, match=fault):
        attack(inputs, labels=tmp_path / "labels.csv")
    assert not out.exists()


def test_a_corrected_label_is_done_again(attack, inputs, tmp_path):
    for table, count in ((CLEAN, 4), (CLEAN.replace("bee", "cat"), 1)):
        (tmp_path / "labels.csv").write_text(table)
        assert len(attack(inputs, labels=tmp_path / "labels.csv")) == count


def test_folders_name_classes(attack, tmp_path):
    inputs = write_pictures(tmp_path / "in", ["3/x.png", "BEE/x.png", "train/Cat/x.png"])
    assert [row["label"] for row in attack(inputs, labels="folders")] == [3, 1, 2]
    with pytest.raises(UsageError, match="'misc' matches none"):
        attack(write_pictures(inputs, ["misc/x.png"]), labels="folders")


def test_the_photos_are_labelled_by_their_wordnet_folders(data, out):
    deepfool("attack", data / "photos", "-o", out, "--labels", "folders", "--max-iter", "1", "--size", "model")
    found = rows(out)
    assert (found[0]["label"], found[0]["clean_name"]) == ("8", "hen")
    assert len({row["label"] for row in found}) == 96
    assert sum(row["status"] == "misclassified" for row in found) == 16


@pytest.mark.parametrize(
    "table",
    [
        "id,label\none,1\ntwo,3\nthree,0\nfour,4",
        "a/one.png 1\na/two.jpg 3\nb/three.png 0\nfour.png 4",
        "Filename;Width;Roi.X1;ClassId\none.png;40;2;1\ntwo.jpg;40;2;3\nthree.png;40;2;0\nfour.png;40;2;4",
    ],
)
def test_the_tables_of_kaggle_imagenet_and_gtsrb_are_read(table, attack, inputs, tmp_path):
    (tmp_path / "labels.csv").write_text(table)
    assert [row["label"] for row in attack(inputs, labels=tmp_path / "labels.csv")] == [1, 3, 0, 4]


@pytest.mark.parametrize("table", ["image,fold\none.png,0", "photo,fold,width\none.png,0,40"])
def test_a_column_that_may_not_be_labels_is_refused_by_name(table, attack, inputs, tmp_path):
    (tmp_path / "labels.csv").write_text(table)
    with pytest.raises(UsageError, match=r"'fold'.* headed label or class"):
        attack(inputs, labels=tmp_path / "labels.csv")


@pytest.fixture
def unnamed(tmp_path):
    """A card for twelve classes with no names."""
    (tmp_path / "twelve.py").write_text("import support\nnet = lambda: support.tiny(12)")
    (tmp_path / "twelve.toml").write_text('architecture = "twelve.py:net"\nresize = 16')
    return tmp_path / "twelve.toml"


def as_image_folder(found, inputs):
    return sorted((row["input"], row["label"]) for row in found) == sorted(ImageFolder(inputs).samples)


def test_word_folders_name_an_unnamed_models_classes(unnamed, attack, tmp_path):
    inputs = write_pictures(tmp_path / "in", [f"{letter}x/1.png" for letter in "aBcDeFgHiJkL"])
    assert as_image_folder(attack(inputs, model=unnamed, labels="folders"), inputs)
    with pytest.raises(UsageError, match="--classes"):
        attack(inputs / "ax", model=unnamed, labels="folders", overwrite=True)


def test_number_folders_that_sort_otherwise_must_be_explained(unnamed, attack, tmp_path):
    inputs = write_pictures(tmp_path / "in", [f"{number}/1.png" for number in range(12)])
    options = {"model": unnamed, "labels": "folders", "overwrite": True}
    for given in (inputs, inputs / "2"):
        with pytest.raises(UsageError, match=r"--classes folders.*--classes indices"):
            attack(given, **options)
    assert as_image_folder(attack(inputs, classes="folders", **options), inputs)
    assert all(row["name"] == f"{row['label']}/1.png" for row in attack(inputs, classes="indices", **options))
    padded = write_pictures(tmp_path / "padded", [f"{number:02}/1.png" for number in range(12)])
    assert as_image_folder(attack(padded, **options), padded)
