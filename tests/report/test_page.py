"""The page, in a real browser."""

import base64
import io
import itertools
import json
import shutil
import time

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from support import TINY_CARD, deepfool, picture, rows, write_pictures

from deepfool_cli.data.find import Finder
from deepfool_cli.evaluation import of_files, plan
from deepfool_cli.report.gallery import gallery
from deepfool_cli.run.job import Job
from deepfool_cli.settings import ModelOptions, Radius, Request

MARKUP = "<img src=x onerror=alert(1)>&amp;'\"<!--<script>"


@pytest.fixture
def browse():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    complaints = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or complaints.append(sent))
        yield lambda path: (page.goto(path.as_uri()), page)[1]
    assert complaints == []


def all_drawn(page):
    deadline = time.monotonic() + 30
    while not page.evaluate("[...document.images].every(image => image.naturalWidth > 0)"):
        page.wait_for_timeout(20)
        assert time.monotonic() < deadline


def test_the_gallery_sorts_filters_and_keeps_names_as_text(browse, attack, inputs, tmp_path):
    write_pictures(inputs, [f"{MARKUP}.png"], size=(30, 50))
    (inputs / "empty.png").touch()
    (tmp_path / "c.toml").write_text(TINY_CARD.replace('["', '["</script><b>').replace(', "', ', "</script><b>'))
    first, second = tmp_path / "<i>$x$", tmp_path / "floats"
    attack(inputs, output=first, model=tmp_path / "c.toml")
    attack(inputs, output=second, format="npy")
    (inputs / "four.png").unlink()
    deepfool("report", first, second, "--html", tmp_path / "page.html")
    page = browse(tmp_path / "page.html")

    def shown():
        return page.locator(".card h4").all_text_contents()

    assert len(shown()) == 12 and page.locator("b, i").count() == 0
    assert page.locator(".card img").count() == 8 * 3 + 2  # a missing source costs only its own pictures
    all_drawn(page)
    fooled = sorted((row for row in rows(first) if row["l2"]), key=lambda row: float(row["distance"]))
    names = [row["input"].removeprefix(f"{inputs}/") for row in fooled]
    page.select_option("#run", "0")
    assert shown() == [*names, "empty.png"]
    page.select_option("#order", "descending")
    assert shown() == [*names[::-1], "empty.png"]
    page.select_option("#status", "error")
    assert shown() == ["empty.png"]
    page.select_option("#status", "")
    page.fill("#search", "ONERROR")
    assert shown() == [f"{MARKUP}.png"] and "</script><b>" in page.inner_text(".card")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_huge_run_makes_a_small_page(browse, attack, inputs, out):
    attack(inputs / "four.png")
    header, row = (out / "results.csv").read_text().splitlines(keepends=True)
    copies = (row.replace("four.png,", f"{'<long name>' * 9}{number}.png,") for number in range(50_000))
    (out / "results.csv").write_text(header + "".join(copies))
    deepfool("report", out, "--html", out / "page.html")
    assert (out / "page.html").stat().st_size < 10_000_000
    page = browse(out / "page.html")
    page.click("#more")
    assert page.locator(".card").count() == 96 and "of the 50000 rows" in page.inner_text("#count")


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2]))), int)[
        ..., :3
    ]


def test_the_large_view_shows_the_true_change_the_path_and_the_other_run(browse, attack, inputs, tmp_path):
    for name, norm in (("a", "2"), ("b", "inf")):
        attack(inputs / "four.png", output=tmp_path / name, size="model", norm=norm)
    deepfool("report", "a", "b", "--html", "page.html", cwd=tmp_path)
    page = browse(tmp_path / "page.html")
    page.select_option("#run", "0")
    for open_it in (lambda card: card.click(), lambda card: card.press("Enter")):
        open_it(page.locator(".card"))
        all_drawn(page)
        text = page.inner_text("#large")
        assert str(inputs / "four.png") in text and "amplified" in text and "/255" in text
        source, adversarial, change = (pixels(image) for image in page.locator("#large img").all()[:3])
        assert (
            page.locator("#large img").count() == 6 and page.locator("#large img").first.bounding_box()["width"] > 300
        )
        assert np.array_equal(adversarial, Image.open(tmp_path / "a/four.png"))
        assert np.array_equal(np.sign(change - 128), np.sign(adversarial - source))
        page.keyboard.press("Escape")


def test_a_changed_source_gives_no_change_picture(browse, attack, inputs, out):
    attack(inputs / "four.png")
    picture(9).save(inputs / "four.png")
    deepfool("report", out, "--html", out / "page.html")
    page = browse(out / "page.html")
    assert page.locator(".card img").count() == 1 and "has changed since the run" in page.inner_text(".card")


def test_a_class_is_matched_exactly_and_back_restores_the_view(browse, attack, tmp_path, out):
    found = attack(write_pictures(tmp_path / "in", [f"ant{n}.png" for n in range(30)]))
    deepfool("report", out, "--html", out / "page.html")
    page, name = browse(out / "page.html"), found[0]["adv_name"]
    page.select_option("#class", name)
    for when, column in (("before", "clean_name"), ("after", "adv_name")):
        page.select_option("#when", when)
        assert page.locator(".card").count() == (count := sum(row[column] == name for row in found)) < 30
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#class"), page.locator(".card").count()) == (name, count)
    page.fill("#search", "unicorn")
    assert "Nothing matches" in page.inner_text("#count")


def test_each_runs_weakest_images_have_pictures_in_every_run(browse, attack, tmp_path):
    inputs = write_pictures(tmp_path / "in", [f"{n}.png" for n in range(260)], size=(20, 20))
    for name, target in (("a", None), ("b", "eel")):
        attack(inputs, output=tmp_path / name, target=target, method="fgsm", size="model")
    deepfool("report", "a", "b", "--html", "page.html", cwd=tmp_path)
    page = browse(tmp_path / "page.html")
    assert page.evaluate("rows.some(row => !row.pictured)")
    assert page.evaluate("rows.every(row => row.siblings.every(other => other.pictured === row.pictured))")
    for run in "01":
        page.select_option("#run", run)
        assert page.locator(".card img").count() == 3 * 48


def test_a_phone_shows_the_answer_and_the_chart_at_once_in_either_colour_scheme(browse, attack, inputs, out):
    attack(inputs, norm="inf")
    deepfool("report", out, "--html", out / "page.html", "--radius", "2/255")
    page = browse(out / "page.html")
    page.set_viewport_size({"width": 375, "height": 667})
    plot = page.locator("#curves .plot")
    assert page.locator("#answer").bounding_box()["y"] < plot.bounding_box()["y"] < 667 - plot.bounding_box()["height"]
    ticks = [tick.bounding_box() for tick in plot.locator(".x").all()]
    assert len(ticks) > 2 and all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(ticks))
    page.emulate_media(color_scheme="dark")
    assert np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("L")).mean() < 64
    assert page.evaluate("[percent(0.99946), percent(0.99996)]") == ["99.9%", ">99.9%"]


def test_an_evaluation_shows_what_was_measured_at_each_radius(browse, card, tmp_path):
    folder = write_pictures(tmp_path / "in", [f"{n}.png" for n in range(12)], size=(10, 10))
    options = ("-m", card, "--radius", "l2:0.1", "--radius", "l2:0.25", "--json", "--html", tmp_path / "page.html")
    (run,) = json.loads(deepfool("evaluate", folder, *options).stdout)["runs"]
    page = browse(tmp_path / "page.html")
    assert page.locator(".card img").count() == 12 + 2 * run["counts"]["fooled"]
    assert page.locator(".plot .points").count() == page.locator(".plot path:not(.grid)").count() == 1
    assert 0 < run["robust_accuracy"][1]["robust"] < run["robust_accuracy"][0]["robust"] < 12
    for at in run["robust_accuracy"]:
        for fate in ("broken", "robust"):
            page.select_option("#status", f"{fate} at L2 {at['radius']}")
            assert page.locator(".card").count() == at[fate]


def test_a_page_with_no_output_folder_keeps_only_the_examples_that_it_shows(card, inputs):
    job = Job(Request(plan([Radius("2", 9)])["l2"], ModelOptions(str(card))))
    run = of_files(job, list(Finder().named([str(inputs)])), None, pictured=2)
    assert len(run.rows) == 4 and len(run.files) == 2 and all(run.files.values())
    assert sum(len(cells) > 11 for _, (cells,) in gallery([run])["images"]) == 2
