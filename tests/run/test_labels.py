import pytest
from support import deepfool, rows, write_pictures

from deepfool_cli.errors import UsageError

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
