"""One picture, with no output folder."""

import pytest
from PIL import Image
from support import deepfool, rows


def test_one_picture_goes_to_its_file_with_a_line_and_a_figure(attack, inputs, card, out, tmp_path):
    (row,) = attack(inputs / "four.png")
    said = deepfool(
        "attack", inputs / "four.png", "-o", "adv.png", "-m", card, "--figure", "f.png", cwd=tmp_path
    ).stderr
    assert (tmp_path / "adv.png").read_bytes() == (out / "four.png").read_bytes()
    assert f"{row['clean_name']} ({row['clean_prob']:.1%}) -> {row['adv_name']}" in said
    assert f"L2 {row['l2']:.4g}" in said and "adv.png" in said
    assert (figure := Image.open(tmp_path / "f.png")).width > 2 * figure.height
    deepfool("attack", inputs / "four.png", "-o", tmp_path / "adv.JPG", "-m", card)
    assert Image.open(tmp_path / "adv.JPG").format == "JPEG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in -o x.png", "must be a folder"),
        ("in/four.png -o in/four.png", "different files"),
        ("in/four.png -o x.png --format jpeg", "extension"),
        ("in/four.png -o out --figure f.png", "one image"),
    ],
)
def test_a_mistake_writes_nothing(arguments, message, inputs, tmp_path):
    before = (inputs / "four.png").read_bytes()
    assert message in deepfool("attack", *arguments.split(), cwd=tmp_path, code=2).stderr
    assert list(tmp_path.iterdir()) == [inputs] and (inputs / "four.png").read_bytes() == before


def test_a_handful_of_inputs_get_a_line_each_and_a_folder_named_like_a_file_stays_one(inputs, card, tmp_path):
    (tmp_path / "old.png").mkdir()
    assert deepfool("attack", inputs, "-o", tmp_path / "old.png", "-m", card).stderr.count(" -> ") == 4
    assert len(rows(tmp_path / "old.png")) == 4


def test_help_shows_five_options_first():
    first = deepfool("attack", "--help").stdout.partition("Start with these:\n")[2].partition("\n\n")[0]
    assert sum(line.startswith("  -") for line in first.splitlines()) == 5
