"""Every figure against a small table, with the expected values worked out separately."""

import json

import pytest
import scipy.stats
from support import deepfool, environment, process

from deepfool_cli.report.figures import interval, paired_p_value
from deepfool_cli.report.words import percent

# Written out in full, so that this is also the test that format version 1 still opens.
TABLE = """\
input,output,status,l2,iterations,clean_class,clean_name,clean_prob,adv_class,adv_name,adv_prob,linf,l2_model,rho,\
gradients,label,message,linf_model
/p/a,a.png,fooled,0.2,1,0,ant,0.9,1,bee,0.5,0.01,0.1,0.001,2,0,,0.003921569
/p/b,b.png,fooled,0.4,2,0,ant,0.8,1,bee,0.5,0.02,0.3,0.002,3,0,,0.007843138
/p/c,c.png,fooled,1.2,6,1,bee,0.7,2,cat,0.5,0.06,0.8,0.006,7,1,,0.03
/p/d,,not_fooled,,11,2,cat,0.99,,,,,,,12,2,not fooled within max-iter 11,
/p/e,,misclassified,,0,0,ant,0.6,,,,,,,0,3,wrong before the attack,
/p/f,,error,,,,,,,,,,,,,,the file is empty,
"""
SETTINGS = {"model": "resnet18", "method": "fast", "candidates": 10, "overshoot": 0.02, "max_iter": 11, "refine": 0}
SETTINGS |= {"norm": "2", "target": None, "size": "original", "format": "png", "quality": 90}


def stored(folder, table=TABLE, version=1, search_version=None, **settings):
    folder.mkdir()
    (folder / "results.csv").write_text(table)
    model = {"name": "net", "class_names": ["ant", "bee", "cat", "dog"]}
    manifest = {"format_version": version, "settings": SETTINGS | settings, "model": model}
    manifest |= {"search_version": search_version} if search_version else {}
    (folder / "run.json").write_text(json.dumps(manifest))
    return folder


def report(*arguments):
    return json.loads(deepfool("report", "--json", *arguments).stdout)["runs"]


def test_every_figure(out):
    (run,) = report(stored(out), *(f"--radius={radius}" for radius in (0, 0.1, 0.5, 99)))
    assert run["counts"] == {"fooled": 3, "not_fooled": 1, "misclassified": 1, "error": 1}
    assert (run["inputs"], run["clean_accuracy"], run["on_grid"]) == (6, 4 / 5, True)
    # The image that was not fooled is beyond the others, so it moves each median up.
    centres = {"l2": (0.6, 0.8), "linf": (0.03, 0.04), "l2_model": (0.4, 0.55), "linf_model": (0.01392157, 0.01892157)}
    for key, expected in (centres | {"iterations": (5, 4), "gradients": (6, 5)}).items():
        assert (run[key]["mean"], run[key]["median"]) == pytest.approx(expected)
    assert (run["rho_adv"], run["median_distance"]) == pytest.approx((0.003, 0.55))
    assert [at["accuracy"] for at in run["robust_accuracy"]] == [4 / 6, 2 / 6, 1 / 6, 0]
    assert [tuple(item.values()) for item in run["weakest_classes"]] == [(0, "ant", 2, 0.2), (1, "bee", 1, 0.8)]
    assert [tuple(item.values())[1:] for item in run["classes"]] == [
        ("ant", 2, 0, 0.2, [2, 1, 0, 0]),
        ("bee", 1, 0, 0.8, [1, 1, 1, 0]),
        ("cat", 1, 0, None, [1, 0, 0, 0]),
        ("dog", 1, 1, None, [0, 0, 0, 0]),
    ]
    assert [tuple(item.values()) for item in run["commonest_flips"]] == [(0, "ant", 1, "bee", 2)]
    assert run["errors"] == [{"input": "/p/f", "message": "the file is empty"}]


def test_radii_are_in_the_runs_norm_and_whole_levels_count_as_within(out):
    (run,) = report(stored(out, norm="inf"), "--radius", "1/255", "--radius", "2/255")
    assert [at["accuracy"] for at in run["robust_accuracy"]] == [2 / 6, 1 / 6]


def test_runs_are_compared_on_the_inputs_that_they_share(tmp_path):
    other = TABLE.replace("/p/a", "/p/z").replace(",0.3,", ",0.7,").replace(",0.4,", ",0.9,")
    runs = stored(tmp_path / "one"), stored(tmp_path / "two", other, format="npy", size="model")
    one, two = report(*runs, "--radius", 0.5)
    assert (one["inputs"], one["robust_accuracy"][0]["accuracy"], two["robust_accuracy"][0]["accuracy"]) == (
        5,
        1 / 5,
        2 / 5,
    )
    text = deepfool("report", *runs, "--radius", 0.5).stdout
    assert all(words in text for words in ("upper bound", "8-bit grid", "in floats", "20.0%", "40.0%", "/p/f"))


def test_the_table_prints_in_any_locale(out):
    ascii_only = environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "L∞" in process("report", stored(out), env=ascii_only, encoding="utf-8").stdout


def test_fail_under_gates_on_robust_accuracy(out):
    gate = ("report", stored(out, search_version=2), "-q", "--fail-under")
    assert deepfool(*gate, 0.16, "--radius", 0.5).stderr == ""
    assert "16.7%" in deepfool(*gate, 0.17, "--radius", 0.5, code=3).stderr
    assert "--radius" in deepfool(*gate, 0.4, code=2).stderr


def test_a_run_of_nothing_but_errors_has_no_figures_and_fails_the_gate(out):
    header, *_, error = TABLE.splitlines()
    (run,) = report(stored(out, f"{header}\n{error}\n"))
    assert run["l2"]["mean"] is run["clean_accuracy"] is None
    deepfool("report", out, "--radius", 1, "--fail-under", 0.01, "--html", out / "page.html", code=3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"table": TABLE.replace(",", ";")}, "comma-separated header"),
        ({"table": TABLE.replace(",0.3,", ",nan,")}, "line 3"),
        ({"table": TABLE + "/p/g,g.png,fooled,0.2"}, "line 8"),
        ({"version": 3}, "newer deepfool"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(damage, message, out):
    assert message in deepfool("report", stored(out, **damage), code=2).stderr


@pytest.mark.parametrize(("count", "total"), [(0, 10), (1, 7), (49, 100), (96, 96), (31_000, 50_000)])
def test_intervals_and_the_paired_test_are_scipys(count, total):
    test = scipy.stats.binomtest(count, total)
    assert interval(count, total) == pytest.approx(tuple(test.proportion_ci(method="wilson")), abs=1e-9)
    assert paired_p_value(count, total - count) == pytest.approx(test.pvalue, rel=1e-6)


def test_a_share_is_never_rounded_to_all_or_none():
    assert [percent(share) for share in (0.99946, 0.9996, 1, 1e-5)] == ["99.9%", ">99.9%", "100.0%", "<0.1%"]


def sizes_table(sizes, folder="/p", label="0"):
    lines = (f"{folder}/{n},{n}.png,fooled,{s},1,0,ant,1,1,bee,1,{s},{s},1,1,{label},,{s}" for n, s in enumerate(sizes))
    return "\n".join([TABLE.splitlines()[0], *lines])


def test_the_answer_comes_first_and_says_which_run_is_tougher(tmp_path):
    stored(tmp_path / "weak", sizes_table([0.1] * 9 + [0.9] * 11))
    stored(tmp_path / "tough", sizes_table([0.9] * 19 + [0.1], "/elsewhere"))
    lines = deepfool("report", "weak", "tough", "--radius", "l2:0.5", cwd=tmp_path).stdout.splitlines()
    answer = [line for line in lines if "older, weaker" not in line]
    assert "Clean accuracy is 100.0%" in answer[0] and "55.0% (95% interval 34.2 to 74.2) at L2 0.5" in answer[0]
    assert "tough is more robust than weak by 40.0 points, which is beyond chance (paired test, p = 0.021)" in answer[2]


def test_a_tie_is_no_evidence_and_does_not_stand_for_the_other_radii(tmp_path):
    stored(tmp_path / "one", sizes_table([0.3] * 10 + [0.7] * 10))
    stored(tmp_path / "two", sizes_table([0.3] * 10 + [2.0] * 10))
    assert "two is more robust than one by 50.0 points" in deepfool("report", "one", "two", cwd=tmp_path).stdout
    assert "does not show that" in deepfool("report", "one", "two", "--radius", 0.5, cwd=tmp_path).stdout


def test_with_no_labels_it_is_not_called_accuracy_and_the_grid_points_to_evaluate(out):
    text = deepfool("report", stored(out, sizes_table([0.5 / 255], label=""), norm="inf")).stdout
    assert "accuracy" not in text and "L∞ 0.5/255" in text and "deepfool evaluate" in text.replace("\n", " ")


def test_the_baseline_gates_on_shared_inputs_wherever_they_lie(tmp_path):
    before = stored(tmp_path / "before", sizes_table([0.9] * 10), search_version=2)
    now = stored(tmp_path / "now", sizes_table([0.9] * 8 + [0.1] * 2, "/moved"), search_version=2)
    gate = ("report", now, "-q", "--radius", 0.5, "--baseline")
    assert "fell from 100.0% to 80.0%" in deepfool(*gate, before, "--max-drop", 0.19, code=3).stderr
    deepfool(*gate, before, "--max-drop", 0.2)
    deepfool("report", before, "--baseline", now)
    unlike = stored(tmp_path / "floats", sizes_table([0.1] * 10), format="npy", size="model")
    assert "cannot be compared" in deepfool(*gate, unlike, code=3).stderr
    assert "only 10 of" in deepfool(*gate, stored(tmp_path / "more", sizes_table([0.1] * 30)), code=3).stderr
    assert "no run is in L∞" in deepfool("report", now, "--radius", "linf:1/255", "--fail-under", 1, code=2).stderr
