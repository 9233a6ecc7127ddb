"""The docs' examples, run as a reader would. `sh` and `python` blocks run; `console` blocks install or time."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from support import ROOT, batch, environment, rows, tiny

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(sh|python|crontab|toml) ?(\S*)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def workplace(tmp_path):
    for name, label in (("chelsea.png", "tabby"), ("coffee.png", "espresso")):
        (tmp_path / "photos" / label).mkdir(parents=True)
        shutil.copy(Path(skimage.data.data_dir, name), tmp_path / "photos" / label)
    return tmp_path


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, workplace):
    script = ""
    for language, file_name, text in blocks(page):
        variables = environment(
            HOME=str(workplace), XDG_CACHE_HOME=environment().get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        )
        if file_name:
            (workplace / file_name).write_text(text)
            continue
        if language == "python":
            script += text
            command = [sys.executable, "-c", script]
        elif language == "crontab":
            (workplace / "deepfool").mkdir()
            (workplace / "deepfool/.venv").symlink_to(sys.prefix)
            variables = {name: value for name, value in variables.items() if name.endswith("HOME")}
            command = ["/bin/sh", "-c", text.split(maxsplit=5)[5]]
        else:
            command = ["bash", "-ec", text]
        done = subprocess.run(command, cwd=workplace, env=variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and "deepfool: " not in done.stderr, f"{text}\n{done.stderr}"
        assert language != "crontab" or done.stdout + done.stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.long
def test_a_wheel_holds_everything_that_the_main_job_and_the_page_need(workplace):
    source = workplace / "source"
    shutil.copytree(ROOT / "deepfool_cli", source / "deepfool_cli")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(workplace)  # so `-m` finds this copy first
    assert (workplace / "deepfool_cli/py.typed").exists()
    for arguments in ("attack photos -o out --target n01440764", "report out --html page.html"):
        subprocess.run([sys.executable, "-m", "deepfool_cli", *arguments.split()], cwd=workplace, check=True)
    assert [row["adv_name"] for row in rows(workplace / "out")] == ["tench", "tench"]


def test_the_development_pages_method_fools_a_model(monkeypatch):
    from deepfool_cli import attack
    from deepfool_cli.engine.methods import METHODS

    (code,) = (text for language, _, text in blocks(ROOT / "docs/development.md") if language == "python")
    exec(code, example := {"__name__": __name__})
    monkeypatch.setitem(METHODS, "fast", example["stages"])
    result = attack(tiny(), batch(6), norm="inf", batch_size=4)
    assert result.success.all() and (255 * result.linf).round().le(result.iterations).all()
    assert result.gradients.tolist() == result.iterations.tolist()


@pytest.mark.long
def test_the_fine_tuning_example_runs(tmp_path):
    digits = batch(100, side=28)[:, 0].numpy()
    np.savez(tmp_path / "digits.npz", images=digits, labels=np.arange(100) % 10)
    said = subprocess.check_output([sys.executable, ROOT / "examples/fine_tune_mnist.py", tmp_path / "digits.npz"])
    assert len(re.findall(rb"rho_adv 0\.\d+", said)) == 2
