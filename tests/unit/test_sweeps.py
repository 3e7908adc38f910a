import itertools
from pathlib import Path

import pytest

from trainstack.common.errors import Problem
from trainstack.common.names import Scope
from trainstack.planning import cost_table
from trainstack.planning.manifest import manifest
from trainstack.planning.planner import Planner
from trainstack.planning.stack import merge_points, plan_stack
from trainstack.targets import parse_target

ECHO = {"command": ["echo", "${{ x }}"]}


def planned(runs, **sections):
    config = {"target": {"kind": "slurm", "root": "/runs"}, "runs": runs, **sections}
    return plan_stack(config, Planner(Scope("p", "s", Path("/"))), parse_target)


def sent(plan):
    return manifest(plan, variables={}, code={})


def test_values_keep_their_types_and_name_their_runs():
    sweep = [{"lr": 1e-5, "deep": True, "sizes": [1, 2], "name": "a b,c"}]
    function = {"function": "m:f", "params": {key: f"${{{{ {key} }}}}" for key in sweep[0]}, "sweep": sweep}
    words = {"command": "run ${{ name }} --lr=${{lr}} ${{ sizes }}", "env": {"DEEP": "${{ deep }}"}, "sweep": sweep}
    trainer = {"trainer": {"workload": "mlp", "lr": "${{ lr }}"}, "nodes": "${{ n }}", "sweep": {"lr": 0.1, "n": [2]}}
    stack = planned({"f": function, "w": words, "t": trainer})
    label = 'deep=true,lr=1e-05,name="a b,c",sizes=[1,2]'
    assert stack.problems == [] and set(stack.runs) == {f"f/{label}", f"w/{label}", "t/lr=0.1,n=2"}
    assert sent(stack.runs[f"f/{label}"])["entry"]["params"] == sweep[0]
    told = sent(stack.runs[f"w/{label}"])
    assert (told["entry"]["argv"], told["env"]) == (["run", "a b,c", "--lr=1e-05", "[1,2]"], {"DEEP": "true"})
    assert (stack.runs["t/lr=0.1,n=2"].spec.trainer.lr, stack.runs["t/lr=0.1,n=2"].spec.nodes) == (0.1, 2)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({"a": ECHO | {"sweep": {name: list(range(100)) for name in "xyzuvw"}}}, "1,000,000,000,000 runs"),
        ({name: ECHO | {"sweep": {"x": list(range(6000))}, "nodes": 0} for name in "ab"}, "more than 10,000"),
        ({"a": ECHO | {"sweep": {"x": range(10**30)}}}, "about 10^30 runs"),
        ({"a": ECHO | {"sweep": {f"x{n}": range(10**4) for n in range(2000)}}}, "about 10^8000 runs"),
        ({"a": ECHO | {"sweep": {"x": [range(10**12)]}}}, "one value has more than"),
        ({"a": ECHO | {"sweep": {"x": itertools.count()}}}, "make a list of it"),
        ({"a": ECHO | {"sweep": ({"x": x} for x in itertools.count())}}, "holds a generator"),
        ({"a": ECHO | {"sweep": {"optimizer.lr": [1]}}}, "because it has a dot"),
        ({"a": ECHO | {"sweep": {"x": [1, 2]}, "max_parallel": "${{ x }}"}}, "one limit for all the points"),
        ({"a": {"command": "true", "max_parallel": 2}}, "runs.a.max_parallel: this is one run"),
        ({"a": ECHO | {"sweep": {"x": range(-50, 1)}, "nodes": "${{ x }}"}}, "51 points, such as `a/x=-50`"),
        ({"a": ECHO | {"sweep": {"x": range(50)}, "output": "/one"}}, "49 points, such as `a/x=1`"),
        (
            {
                name: ECHO | {"sweep": {"x": range(50)}, "after": after}
                for name, after in [("a", []), ("b", "a/y=${{x}}")]
            },
            "50 points, such as `b/x=0`. Did you mean `a/x=0`?",
        ),
        ({"a": ECHO | {"sweep": {"x": []}}}, "is empty"),
        ({"a": ECHO | {"sweep": [1, 2]}}, "expected a grid"),
        ({"a": ECHO | {"sweep": {"x": [1, "1"]}}}, "x=1 is there twice"),
        ({"a": ECHO | {"sweep": {"output": [1]}}}, "cannot name a value"),
        ({"a": ECHO | {"sweep": {"y": [1]}}}, "`x` cannot be substituted"),
        ({"a": ECHO | {"sweep": {"x": [1], "y": [1]}}}, "sweep.y: nothing uses this"),
        ({"a": ECHO | {"sweep": {"x": [1, 2]}, "output": "/one"}}, "writes there too"),
        ({"a": ECHO | {"sweep": {"x": [1]}}, "a/x=1": {"command": "true"}}, "name of another run"),
        ({"a": {"command": "true", "after": "bb"}, "b": {"command": "true"}}, "Did you mean `b`?"),
        ({"a": {"command": ["ls", "${{ runs.b.output }}"]}, "b": {"command": "true"}}, "Add it to `after`"),
        (
            {name: {"command": "true", "after": other} for name, other in zip("abc", "bca", strict=True)},
            "a -> b -> c -> a",
        ),
    ],
)
def test_what_is_wrong_is_named_and_not_a_thousand_times(runs, message):
    problems = [str(problem) for problem in planned(runs).problems]
    assert any(message in problem for problem in problems) and len(problems) < 4, problems


def test_a_point_can_follow_its_counterpart_and_inherits_a_change_or_a_suspension():
    def stack(**keys):
        follower = {"command": ["ls", "${{ runs.a/x=${{ x }}.output }}"], "after": "a/x=${{ x }}"}
        return planned({"b": follower, "a": ECHO | keys}, defaults={"sweep": {"x": [1, 2]}}).runs

    runs = stack()
    assert sent(runs["b/x=2"])["entry"]["argv"] == ["ls", runs["a/x=2"].output]
    assert stack(attempt=2)["b/x=2"].fingerprint != runs["b/x=2"].fingerprint == stack(retries=2)["b/x=2"].fingerprint
    assert stack(suspend=True)["b/x=1"].spec.suspend


def test_the_totals_say_what_they_leave_out():
    runs = {
        "a": {"command": "true", "gpus": 4, "queue": "q", "time_limit": "2h"},
        "b": {"command": "true", "gpus": 4, "queue": "q"},
        "c": {"command": "true", "gpus": 1, "time_limit": "1h"},
        "d": {"command": "true", "gpus": 4, "time_limit": "1h", "suspend": True},
    }
    stack = planned(runs, queues={"q": {"gpus": 6, "price_per_gpu_hour": 1.5}})
    rows = {key: cost_table.row(run, None) for key, run in stack.runs.items()}
    assert cost_table.cells(rows, {})[1] == ["a", "1", "4", "q", "67%", "8", "12.00"]
    assert cost_table.sentence(cost_table.totals(rows.values())) == (
        "In all: 3 runs on 9 GPUs; at most 7 at once; 9 GPU-hours at the time limits, without retries; "
        "1 with no time limit; cost 12.00, and 2 unpriced."
    )


@pytest.mark.parametrize(
    ("value", "warns"),
    [
        ({"loguniform": [0.0001, 0.1]}, True),
        ({"distribution": "log_uniform_values", "min": 0.0001, "max": 0.1}, True),
        ({"values": [1, 2]}, True),
        ({"type": "float", "low": 0, "high": 1}, True),
        ({"grid_search": [1, 2]}, True),
        ("tune.loguniform(1e-4, 1e-1)", True),
        ({"name": "adam", "betas": [0.9, 0.95]}, False),
        ("uniform", False),
    ],
)
def test_what_looks_like_a_range_stays_a_value_and_gets_a_warning(value, warns):
    stack = planned({"a": ECHO | {"sweep": {"x": value}}})
    assert list(stack.sweeps["a"].values()) == [{"x": value}]
    assert [each.warning and "looks like a range" in each.message for each in stack.problems] == [True] * warns


def test_a_default_limit_reaches_only_the_sweeps():
    stack = planned({"a": ECHO | {"sweep": {"x": [1]}}, "b": {"command": "true"}}, defaults={"max_parallel": 3})
    assert stack.problems == []
    assert {key: run.spec.max_parallel for key, run in stack.runs.items()} == {"a/x=1": 3, "b": None}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"gpus": "${{ x }}"}, "4 runs on 10 GPUs; at most 7 at once"),
        ({"gpus": "${{ x }}", "queue": "q"}, "at most 6 at once"),
        ({}, "at most 2 runs at once"),
    ],
)
def test_the_totals_count_the_largest_points_that_may_run_together(keys, said):
    stack = planned({"a": ECHO | {"sweep": {"x": [1, 2, 3, 4]}, "max_parallel": 2} | keys}, queues={"q": {"gpus": 6}})
    assert said in cost_table.sentence(cost_table.totals(cost_table.row(run, None, "a") for run in stack.runs.values()))


def test_merging_keeps_problems_of_different_kinds_apart():
    problems = [Problem(("runs", f"a/x={x}", "gpus"), f"{x} GPUs are too many.", x) for x in range(9, 40)]
    problems += [Problem(("runs", "a/x=9", "gpus"), "this is odd.", warning=True), Problem(("queues", "q"), "no.")]
    problems += [Problem(("runs", f"a/x={word}", "image"), f"{word} is unknown.") for word in "abcdefg"]
    merged = merge_points("a", problems)
    assert [str(each) for each in merged[:3]] == [
        "queues.q: no.",
        "runs.a.gpus = 9: 9 GPUs are too many. This applies to 31 points, such as `a/x=9`.",
        "runs.a.gpus: this is odd. This applies to the point `a/x=9`.",
    ]
    assert [each.warning for each in merged] == [False, False, True] + [False] * 6
    assert str(merged[-1]) == "runs.a.image: there are other problems here, in 2 points."


def test_the_points_of_a_sweep_share_what_they_come_after():
    """A copy for each point would be quadratic, in time and in memory."""
    runs = planned({"a": ECHO, "b": ECHO | {"after": "a"}}, defaults={"sweep": {"x": [1, 2]}}).runs
    assert runs["b/x=1"].after["a"] is runs["b/x=2"].after["a"]
    assert runs["b/x=1"].after["a"].outputs == [runs["a/x=1"].output, runs["a/x=2"].output]
