"""The page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import TINY_CARD, deepfool, rows, write_pictures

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
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    fooled = sorted((row for row in rows(first) if row["l2"]), key=lambda row: float(row["l2_model"]))
    names = [row["input"].removeprefix(f"{inputs}/") for row in fooled]
    page.select_option("#run", "0")
    assert shown() == [*names, "empty.png"]
    page.select_option("#sort", "largest")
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
    copies = (row.replace("four.png,", f"{'<long name>' * 9}{number}.png,", 1) for number in range(50_000))
    (out / "results.csv").write_text(header + "".join(copies))
    deepfool("report", out, "--html", out / "page.html")
    assert (out / "page.html").stat().st_size < 10_000_000
    page = browse(out / "page.html")
    page.click("#more")
    assert page.locator(".card").count() == 96 and "of the 50000 rows" in page.inner_text("#count")
