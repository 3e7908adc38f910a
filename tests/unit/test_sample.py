"""Random search."""

import decimal
import hashlib
import json

import pytest

from tests.unit.stacks import errors, plan, plan_file
from trainstack import RunSpec
from trainstack.spec.sweep import expand

RANGES = {
    "lr": {"loguniform": [0.0001, 0.1]},
    "drop": {"uniform": [-0.5, 0.5]},
    "layers": {"integer": [2, 8]},
    "kind": {"choice": ["adam", "sgd", {"name": "lion"}]},
}


def drawn(count, ranges, **more):
    points, problems = expand("a", {"sample": {"count": count, "ranges": ranges, **more}})
    assert [str(problem) for problem in problems if not problem.warning] == []
    return points


def values(count, written):
    return [point["x"] for point in drawn(count, {"x": written}).values()]


def test_the_points_of_a_seed_never_change():
    """They name users' runs, so a release that drew others would retrain every search."""
    assert list(drawn(3, RANGES, seed=7)) == [
        'a/drop=-0.3586,kind={"name":"lion"},layers=2,lr=0.0006157',
        "a/drop=-0.2059,kind=sgd,layers=8,lr=0.0001936",
        "a/drop=0.09502,kind=adam,layers=2,lr=0.04696",
    ]
    many = json.dumps(drawn(500, RANGES))
    assert hashlib.sha256(many.encode()).hexdigest()[:16] == "717ba8abf2705e0a"


def test_a_higher_count_only_adds_points_and_another_seed_gives_others():
    few, more = list(drawn(5, RANGES)), list(drawn(9, RANGES))
    assert more[:5] == few and len(more) == 9
    assert set(drawn(5, RANGES, seed=1)).isdisjoint(few)


def test_the_order_and_spelling_of_keys_and_a_programs_decimal_context_change_no_point():
    respelt = dict(reversed(RANGES.items())) | {"lr": {"log-uniform": ["1e-4", "0.1"]}, "layers": {"integer": (2.0, 8)}}
    expected = drawn(20, RANGES)
    with decimal.localcontext(prec=2, rounding=decimal.ROUND_UP, traps=[decimal.Inexact]):
        assert drawn(20, respelt) == expected


def test_draws_have_four_digits_and_follow_their_distribution():
    even, logarithmic = values(600, {"uniform": [0, 3]}), values(600, {"loguniform": [0.001, 1]})
    assert all(value == float(f"{value:.4g}") for value in even + logarithmic)
    for low in range(3):
        assert 160 < sum(low <= value < low + 1 for value in even) < 240
        assert 160 < sum(10 ** (low - 3) <= value < 10 ** (low - 2) for value in logarithmic) < 240


@pytest.mark.parametrize(
    ("written", "every"),
    [
        ({"integer": [-1, 2]}, [-1, 0, 1, 2]),
        ({"choice": [1, 2, 2.0, 3]}, [1, 2, 3]),
        ({"choice": range(2)}, [0, 1]),
        ({"uniform": [1.0001, 1.0029]}, [1.001, 1.002]),
        ({"uniform": [-1.002, -1]}, [-1.002, -1.001, -1]),
        ({"uniform": [0, 0]}, [0]),
        ({"loguniform": [0.9998, 1.001]}, [0.9998, 0.9999, 1, 1.001]),
    ],
)
def test_a_small_range_gives_each_of_its_values_once_and_no_more(written, every):
    assert sorted(values(len(every), written)) == every
    points, [problem] = expand("a", {"sample": {"count": len(every) + 1, "ranges": {"x": written}}})
    assert not points and f"hold only {len(every)} different point" in str(problem)


def test_the_search_for_a_value_that_is_hardly_ever_drawn_ends():
    lopsided = {"x": {"choice": [0] * 99_999 + [1]}}
    assert "draws gave only 1 different point." in str(expand("a", {"sample": {"count": 2, "ranges": lopsided}})[1][0])


def test_each_draw_runs_with_each_point_of_the_sweep(tmp_path):
    stack = plan_file(
        tmp_path,
        """
        config:
          runs:
            a:
              trainer: {workload: mlp, lr: "${{ lr }}", seed: "${{ n }}"}
              sweep: {n: [1, 2]}
              sample: {count: 3, ranges: {lr: {loguniform: [1e-4, "1e-1"]}}}
        """,
    )
    rates = [point["lr"] for point in drawn(3, {"lr": RANGES["lr"]}).values()]
    assert stack.problems == []
    assert [(run.spec.trainer.lr, run.spec.trainer.seed) for run in stack.runs.values()] == [
        (lr, seed) for lr in rates for seed in (1, 2)
    ]


def test_a_run_adds_to_the_defaults_and_replaces_a_range_whole(tmp_path):
    def points(default, own):
        config = {"defaults": {"sample": default}, "runs": {"a": {"command": "true", **own}}}
        stack = plan(tmp_path, config)
        assert errors(stack) == []
        return stack.sweeps.get("a")

    default, whole = {"count": 2, "ranges": RANGES}, {"lr": {"integer": [1, 9]}}
    assert points(default, {}) == drawn(2, RANGES)
    assert points(default, {"sample": None}) is None
    changed = {"count": 3, "ranges": whole | {"drop": None, "kind": None}}
    assert points(default, {"sample": changed}) == drawn(3, whole | {"layers": RANGES["layers"]})
    assert points({"count": 2, "seed": 5}, {}) is None
    assert points({"count": 2, "seed": 5}, {"sample": {"ranges": whole}}) == drawn(2, whole, seed=5)


def test_a_spec_with_a_sample_is_a_sweep_and_gives_the_same_points():
    spec = RunSpec(command="true", sample={"count": 4, "ranges": RANGES})
    assert spec.is_sweep and not RunSpec(command="true").is_sweep
    assert expand("a", {"sample": spec.sample})[0] == drawn(4, RANGES)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"count": None}, "sample.count: this key is needed"),
        ({"count": 0}, "expected 1 or more"),
        ({"count": 10**12}, "2,000,000,000,000 runs, and a stack holds 10,000"),
        ({"count": 6000}, "all 2 points of `sweep`, so this is 12,000 runs"),
        ({"seed": "abc"}, "expected a whole number"),
        ({"ranges": {}}, "nothing to draw"),
        ({"ranges": {"n": {"integer": [1, 9]}}}, "`sweep` gives this name its values too"),
        ({"ranges": {"optimizer.lr": {"integer": [1, 9]}}}, "because it has a dot. Call it `optimizer_lr`"),
        ({"ranges": {"x": [0.1, 0.2]}}, "expected a range, as in {uniform"),
        ({"ranges": {"x": {"min": 1, "max": 2, "distribution": "uniform"}}}, "expected a range, as in {uniform"),
        ({"ranges": {"x": {"uniform": None}}}, "expected a range"),
        ({"ranges": {"x": {"uniform": [0, 1], "integer": [0, 1]}}}, "Keep one"),
        ({"ranges": {"x": {"uniform": [0, 1], "log": True}}}, "ranges.x.log: unknown key"),
        ({"ranges": {"x": {"uniform": [0, 1, 2]}}}, "expected two numbers"),
        ({"ranges": {"x": {"uniform": "12"}}}, "expected two numbers"),
        ({"ranges": {"x": {"uniform": [0, "inf"]}}}, "expected finite numbers"),
        ({"ranges": {"x": {"uniform": [1, 0]}}}, "Write the lowest first"),
        ({"ranges": {"x": {"uniform": [0.99991, 0.99999]}}}, "rounded to 4 significant digits"),
        ({"ranges": {"x": {"loguniform": [-4, -1]}}}, "not their logarithms"),
        ({"ranges": {"x": {"integer": [0, 1.5]}}}, "expected whole numbers"),
        ({"ranges": {"x": {"integer": [0, 10**30]}}}, "2^53"),
        ({"ranges": {"x": {"choice": []}}}, "expected a list of values"),
        ({"ranges": {"x": {"choice": range(10**30)}}}, "Use `integer`"),
    ],
)
def test_a_bad_sample_gets_one_error_with_its_cause(sample, message, tmp_path):
    run = {"command": "true", "sweep": {"n": [1, 2]}, "sample": {"count": 2, "ranges": RANGES} | sample}
    [error] = errors(plan(tmp_path, {"runs": {"a": run}}))
    assert message in error
