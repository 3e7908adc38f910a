from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainstack import QueueSpec, RunSpec, StorageSpec
from trainstack.common.units import format_duration, format_size, parse_duration, parse_size
from trainstack.components.arguments import QueueArgs, RunArgs, StorageArgs
from trainstack.spec.defaults import with_defaults
from trainstack.spec.parsing import parse


def errors(model, **keys):
    return [str(problem) for problem in parse(model, keys, ("x",))[1]]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90m", 5400), ("1.5h", 5400), ("1h 30m", 5400), ("2 Days", 172800), ("12:00:00", 43200), ("1-12", 129600)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["90", "01:00", "1.5", "0s", "-1h", "1 month", "1:99:00", ""])
def test_ambiguous_and_wrong_durations_are_refused(text):
    with pytest.raises(ValueError, match=r"units|between"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"), [("64Gi", 64 * 2**30), ("64 GB", 64 * 10**9), ("64G", 64 * 10**9), ("1.5gib", 3 * 2**29)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["64", "512m", "0Gi", "Gi", "-1G"])
def test_ambiguous_and_wrong_sizes_are_refused(text):
    with pytest.raises(ValueError, match=r"unit|zero"):
        parse_size(text)


@given(st.integers(1, 10**8), st.integers(1, 2**60))
def test_units_survive_being_written_and_read(seconds, size):
    assert parse_duration(format_duration(seconds)) == seconds
    assert parse_size(format_size(size)) == size


@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ({}, (1, 0, 1)),
        ({"gpus": 4}, (1, 4, 4)),
        ({"gpus": 16, "gpus_per_node": 8}, (2, 8, 8)),
        ({"gpus": 16, "nodes": 4}, (4, 4, 4)),
        ({"nodes": "2", "gpusPerNode": 8, "processes-per-node": 1}, (2, 8, 1)),
    ],
)
def test_any_two_of_the_counts_give_the_third(keys, ranks):
    run = RunSpec(module="train", **keys)
    assert (run.node_count, run.node_gpus, run.node_processes) == ranks


def test_values_are_read_as_people_write_them():
    run = RunSpec(
        command="python 'my script.py' --out ${{ output }}",
        args=[1e-4, 3, True],
        env=["A=b=c", {"name": "B", "value": 1}],
        setup="module load cuda",
        cpus_per_node="500m",
        time_limit=timedelta(hours=1),
        suspend="yes",
        image=None,
    )
    assert run.command == ("python", "my script.py", "--out", "${{output}}")
    assert run.args == ("0.0001", "3", "true")
    assert (run.env, run.setup) == ({"A": "b=c", "B": "1"}, ("module load cuda",))
    assert (run.cpus_per_node, run.time_limit, run.suspend, run.started_by) == (0.5, timedelta(hours=1), True, "none")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"module": None}, "x: there is nothing to run"),
        ({"script": "a.py"}, "has script and module. Keep one"),
        ({"module": "train.py"}, "For a file, use `script`"),
        ({"gpus": 8, "nodes": 3}, "x.gpus = 8: 3 nodes x 2 gpus_per_node = 6, not 8"),
        ({"nodes": 0}, "x.nodes = 0: expected 1 or more"),
        ({"nodes": True}, "expected a number"),
        ({"nodes": 1.5}, "expected a whole number"),
        ({"wait": "complete"}, "Did you mean `completed`?"),
        ({"nodez": 2}, "x.nodez: unknown key. Did you mean `nodes`?"),
        ({"time_limit": "1h", "timeLimit": "2h"}, "given twice"),
        (
            {"args": ["${{ ouput }}"]},
            'x.args[0] = "${{ ouput }}": `ouput` cannot be substituted. Did you mean `output`',
        ),
        ({"args": ["${{ storage.data }}"]}, "`storage.data` is not mounted"),
        ({"args": "a && b"}, "no shell reads this"),
        ({"args": ["a\0"]}, "NUL"),
        ({"args": ["a" * 200_000]}, "longer than"),
        ({"env": {"RANK": 1}}, "trainstack sets this variable"),
        ({"env": {"A B": 1}}, 'x.env["A B"]'),
        ({"params": {"a": 1}}, "only a function takes params"),
        ({"code": "a", "workdir": "b"}, "Keep one"),
        ({"module": None, "trainer": "lama"}, "Did you mean `llama`?"),
        ({"module": None, "trainer": {"workload": "mlp", "model": "1b"}}, "x.trainer.model: unknown key"),
        ({"module": None, "trainer": "llama", "dtype": "bfloat16"}, "x.dtype: unknown key. It belongs under `trainer`"),
        ({"module": None, "trainer": {"workload": "mlp", "gpus": 1}}, "gpus: unknown key. It belongs to the run"),
        ({"module": None, "trainer": {"workload": "llama", "model": {"heads": 3}}}, "hidden 64 / heads 3"),
        ({"module": None, "trainer": {"workload": "mlp", "parallel": {"dp": 2}}}, "the run has 1 ranks"),
    ],
)
def test_each_mistake_gets_one_message(keys, message):
    (error,) = errors(RunSpec, **{"module": "train", **keys})
    assert message in error


def test_bad_values_do_not_hide_conflicts():
    found = errors(RunSpec, module="a", script="b.py", retries=-1, gpus=3, nodes=2, colour="red")
    assert len(found) == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"secrets": "hunter2"},
        {"secrets": {"A B": "hunter2"}},
        {"secret": {"A": "hunter2"}},
        {"secrets": {"A": ["hunter2"]}},
        {"secrets": {"A": "hunter2"}, "env": {"A": "b"}},
    ],
)
def test_no_error_shows_a_secret(keys):
    (error,) = errors(RunSpec, module="a", **keys)
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (QueueSpec, {"existing": "a", "gpus": 2}, "never changed"),
        (StorageSpec, {"kind": "nfs", "path": "/a"}, "needs `server`"),
        (StorageSpec, {"kind": "pvc", "mount": "/a"}, "`size` for a new claim"),
        (StorageSpec, {"kind": "host", "path": "/a", "sub_path": "../b"}, "inside the storage"),
        (StorageSpec, {"path": "/a"}, "x.kind: this key is needed"),
    ],
)
def test_queue_and_storage_mistakes(model, keys, message):
    (error,) = errors(model, **keys)
    assert message in error


def test_defaults_are_merged_key_by_key():
    defaults = {"script": "a.py", "args": ["x"], "env": {"A": 1, "a": 2}, "timeLimit": "1h", "queue": "q"}
    assert with_defaults({"env": {"A": 3}, "time_limit": "2h", "queue": None}, defaults) == {
        **{"script": "a.py", "args": ["x"], "env": {"A": 3, "a": 2}, "time_limit": "2h", "queue": None}
    }
    assert set(with_defaults({"trainer": "mlp"}, defaults)) == {"trainer", "env", "timeLimit", "queue"}


@pytest.mark.parametrize(
    ("arguments", "model"), [(RunArgs, RunSpec), (QueueArgs, QueueSpec), (StorageArgs, StorageSpec)]
)
def test_the_components_take_the_keys_of_the_stack_file(arguments, model):
    assert set(arguments.__annotations__) == set(model.model_fields)


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_every_spelling_of_a_duration_means_the_same(days, hours, minutes, seconds):
    spellings = [
        f"{days}d{hours}h{minutes}m{seconds}s",
        f" {days} Days {hours} hrs {minutes} MIN {seconds} seconds",
        f"{days}-{hours:02}:{minutes:02}:{seconds:02}",
        f"{days * 24 + hours}:{minutes}:{seconds}",
    ]
    assert set(map(parse_duration, spellings)) == {timedelta(days, seconds, 0, 0, minutes, hours).total_seconds()}


@given(st.integers(1, 4096), st.integers(1, 5), st.sampled_from(["", " "]), st.sampled_from(["", "B"]))
def test_only_an_i_makes_a_size_binary(number, power, space, suffix):
    start = f"{number}{space}{'KMGTP'[power - 1]}"
    assert (parse_size(start + suffix), parse_size(f"{start}i{suffix}")) == (number * 1000**power, number * 1024**power)


@given(st.text("0123456789.:- eEhmsdGiB\u0663", max_size=12), st.sampled_from([parse_duration, parse_size]))
def test_any_text_is_a_positive_amount_or_is_refused_with_a_fix(text, read):
    try:
        assert read(text) >= 1
    except ValueError as error:
        assert any(fix in str(error) for fix in ("Write it with", "leave the key out", "Check its unit"))


def test_the_description_of_time_limit_says_where_it_covers_all_tries():
    assert "all tries together on Slurm and under Kueue" in RunSpec.model_fields["time_limit"].description
