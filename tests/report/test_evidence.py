"""The gate passes only on evidence."""

import json

import pytest
from support import TINY_CARD, deepfool, rows, write_pictures

from deepfool_cli.report.evidence import are_robust, objections, suspicion, unknown_at, unlike
from deepfool_cli.results.manifest import SEARCH_VERSION, Manifest, ModelIdentity
from deepfool_cli.results.rows import Row
from deepfool_cli.results.stored_run import StoredRun
from deepfool_cli.settings import ModelOptions, Request, Settings

pytestmark = pytest.mark.quick


def gate(*folders, radius=0.001, under=0.5, code=3):
    done = deepfool(
        "report", *folders, "--radius", radius, "--fail-under", under, "--json", "--allow-unlabelled", code=code
    )
    return json.loads(done.stdout)["runs"][0], done.stderr


def accuracy(run):
    return run["robust_accuracy"][0]["accuracy"]


@pytest.fixture
def twenty(tmp_path):
    return write_pictures(tmp_path / "in", [f"{n:02}.png" for n in range(20)])


def test_one_shard_is_unfinished_until_the_others_have_run(attack, twenty, card, out):
    done = len(attack(twenty, shard="0/2"))
    run, said = gate(out)
    assert accuracy(run) is None and f"unfinished: {done} of 20" in said
    assert "unfinished" in deepfool("verify", out, "-m", card).stderr
    attack(twenty / rows(out)[0]["name"])  # a smaller job in the same folder does not finish the first
    gate(out)
    attack(twenty, shard="1/2")
    assert accuracy(gate(out, code=0)[0]) == 1


def test_errors_count_against_the_gate(attack, twenty, out):
    for path in sorted(twenty.iterdir())[1:]:
        path.write_text("")
    attack(twenty)
    assert accuracy(gate(out)[0]) == 1 / 20


def test_clean_accuracy_counts_an_image_whose_attack_was_an_error(attack, tmp_path, out):
    (tmp_path / "flat.py").write_text(
        "from support import *\nnet = lambda: affine(torch.zeros(5, 768), torch.arange(5.0))"
    )
    (tmp_path / "c.toml").write_text(TINY_CARD.replace("support:tiny", "flat.py:net"))
    attack(write_pictures(tmp_path / "in", ["eel/1.png", "ant/1.png"]), model=tmp_path / "c.toml", labels="folders")
    run, _ = gate(out)
    assert (run["counts"]["error"], run["clean_accuracy"], accuracy(run)) == (1, 0.5, None)


@pytest.mark.parametrize(("options", "reason"), [({"format": "jpeg"}, "JPEG"), ({"target": "bee"}, "targeted")])
def test_jpeg_and_targets_give_no_robust_accuracy(options, reason, attack, inputs, out):
    attack(inputs, **options)
    run, said = gate(out, under=0)
    assert accuracy(run) is None and reason in said


def test_a_search_that_was_cut_short_vouches_only_for_where_it_went(attack, twenty, out):
    searched = [row["searched"] for row in attack(twenty, max_iter=1, method="paper") if row["status"] == "not_fooled"]
    assert searched
    assert accuracy(gate(out, radius=50, under=0.01)[0]) == 0
    assert accuracy(gate(out, radius=0.99 * min(searched), under=0, code=0)[0]) >= len(searched) / 20


def test_each_run_is_gated_on_all_its_rows(attack, twenty, tmp_path):
    found = sorted(attack(twenty, output=tmp_path / "full"), key=lambda row: row["distance"])
    attack(found[-1]["input"], output=tmp_path / "partial")
    run, said = gate(tmp_path / "full", tmp_path / "partial", radius=found[-2]["distance"])
    assert run["left_out"] == 19 and "full" in said and "5.0%" in said


@pytest.mark.parametrize("size", ["original", "model"])
def test_a_small_file_is_measured_in_its_own_pixels(size, attack, tmp_path, out):
    found = attack(write_pictures(tmp_path / "in", ["1.png", "2.png", "3.png"], size=(5, 5)), size=size)
    for row in found:
        assert row["distance"] == pytest.approx(row["l2"] if size == "original" else row["l2_model"] / 4, rel=1e-5)
    assert accuracy(gate(out, radius=max(row["distance"] for row in found))[0]) == 0


def made_up(counts, steps=None, version=SEARCH_VERSION, **settings):
    """A run with so many rows of each status, distance and mark."""
    found = [
        Row(status=status, distance=size, gradient_check=mark, searched=0.5 if status == "not_fooled" else None)
        for (status, size, mark), count in counts.items()
        for _ in range(count)
    ]
    request, model = Request(Settings(**settings), ModelOptions("net")), ModelIdentity("net", preprocessing=steps or {})
    return StoredRun("run", Manifest(request, model, version), found)


def test_an_example_that_rounds_to_the_radius_is_never_robust_there():
    run = made_up({}, method="evaluate", radii=(0.5, 1.0))
    run.rows.extend(Row(status="fooled", distance=distance, searched=0.5) for distance in (0.5000004, 0.51))
    assert are_robust(run, 0.5) == [False, True]


@pytest.mark.parametrize(("marked", "objects"), [(50, True), (6, True), (5, False)])
def test_marks_are_weighed_against_the_survivors_alone(marked, objects):
    broken = {("fooled", 0.1, None): 1900}
    evaluated = broken | {("not_fooled", None, "misled"): marked, ("not_fooled", None, None): 100 - marked}
    run = made_up(evaluated, method="evaluate", radii=(0.5,))
    assert bool(objections(run)) == objects and sum(are_robust(run, 0.5)) == 100 - marked
    attacked = made_up(broken | {("fooled", 1.0, "misled"): marked, ("fooled", 1.0, None): 100 - marked})
    assert bool(unknown_at(attacked, 0.5)) == objects and not unknown_at(attacked, 0.05)


def test_a_radius_that_is_typed_with_fewer_digits_is_the_one_that_was_measured():
    run = made_up({("fooled", 0.4999999, None): 1, ("not_fooled", None, None): 1}, method="evaluate", radii=(0.5,))
    assert are_robust(run, 0.499997) == are_robust(run, 0.500003) == [False, True]


def test_unreadable_inputs_alone_give_no_figure():
    assert "none of its inputs" in objections(made_up({("error", None, None): 3}))[0]


@pytest.mark.parametrize(
    "other", [{"max_iter": 5}, {"overshoot": 0.5}, {"candidates": 3}, {"steps": {"crop": [8, 8]}}, {"version": 1}]
)
def test_all_that_moves_a_figure_makes_runs_unlike(other):
    assert len(unlike(made_up({}), made_up({}, **other))) == 1
    assert not unlike(made_up({}), made_up({}, {"mean": [0.5]}))


def test_an_attack_on_wrong_gradients_passes_no_gate(attack, twenty, tmp_path, out):
    code = "from support import *\nnet = lambda: Wrapped(tiny(), with_backward(lambda w: w.flip(3)))"
    (tmp_path / "wrong.py").write_text(code)
    (tmp_path / "c.toml").write_text(TINY_CARD.replace("support:tiny", "wrong.py:net"))
    attack(twenty, model=tmp_path / "c.toml")
    assert "gradients cannot be trusted" in gate(out, under=0)[1]


def test_rows_from_an_older_search_pass_no_gate_until_they_are_overwritten(attack, twenty, out):
    attack(twenty / "00.png")
    manifest = json.loads((out / "run.json").read_text())
    del manifest["search_version"], manifest["doubts"]
    (out / "run.json").write_text(json.dumps(manifest))
    attack(twenty)
    run, said = gate(out)
    assert accuracy(run) == 1 and "older, weaker search" in said
    attack(twenty, overwrite=True)
    gate(out, code=0)


def test_two_methods_on_one_model_are_a_comparison_of_attacks(attack, twenty, tmp_path):
    runs = [attack(twenty, output=tmp_path / method, method=method) for method in ("fast", "fgsm")]
    radius = sorted(row["distance"] for row in runs[0])[10]
    said = deepfool("report", "fast", "fgsm", "--radius", radius, cwd=tmp_path).stdout
    assert "the attack in fast is stronger than that in fgsm" in said and "more robust" not in said


def test_chance_and_one_answer_are_suspect_but_a_sound_model_is_not():
    assert "near chance" in suspicion({(label, (label + (label > 1)) % 12): 10 for label in range(12)}, 12)
    assert "one answer" in suspicion({(None, 1): 39, (None, 2): 1}, 10)
    assert suspicion({(0, 0): 70, (1, 1): 20, (1, 0): 10}, 2) is suspicion({(3, 3): 50}, 10) is None


def test_the_summary_and_the_report_lead_with_a_suspicion(attack, twenty, card, tmp_path, out):
    wrong = [f"{row['input']},{(row['clean_class'] + n % 4 + 1) % 5}" for n, row in enumerate(attack(twenty))]
    (tmp_path / "labels.csv").write_text("\n".join(wrong))
    command = ("attack", twenty, "-o", out, "-m", card, "--labels", tmp_path / "labels.csv", "--overwrite", "-q")
    assert "check" in deepfool(*command).stderr.lower()
    assert "check" in deepfool("report", out).stdout.splitlines()[0].lower()
