"""Stack files as people write them. tests/local/test_input.py holds our reading to Pulumi's own."""

import re
import time
from pathlib import Path

import pytest

from tests.unit.stacks import SETTINGS, errors, plan, plan_file
from trainstack import RunSpec
from trainstack.archives import snapshot
from trainstack.common import limits
from trainstack.common.config_file import read_config_file
from trainstack.common.errors import TrainstackError
from trainstack.planning.stack_file import Project

CLEAN = """\
config:
  target: {kind: local, emulate_gpus: 8}
  queues:
    q: {gpus: 8, gpu_type: H100, memory: 128Gi}
  runs:
    é:
      module: train
      args: [--lr, "0.0001", --name, a b]
      env: {A: "1", B: "yes"}
      gpus: 2
      gpu_type: H100
      queue: q
      memory_per_node: 64Gi
      time_limit: 90m
      protect: true
"""
ARGS, ENV = '[--lr, "0.0001", --name, a b]', '{A: "1", B: "yes"}'
WITH_DEFAULTS = CLEAN + "  defaults:\n    env: "
FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "document marks": f"---\n{CLEAN}---\n",
    "merge keys": "x: &x {module: train, gpus: 4}\ny: &y {module: other}\n"
    + CLEAN.replace("module: train", "<<: [*x, *y]"),
    "anchor in a section": "defaults: &x {module: train}\n" + CLEAN.replace("module: train", "<<: *x"),
    "anchor under config": CLEAN.replace("config:", "config:\n  x-base: &x {module: train}").replace(
        " module: train\n", " <<: *x\n"
    ),
    "anchor used again": "x: [&n 1, &n 2]\n" + CLEAN.replace("gpus: 2", "gpus: *n"),
    "empty values": CLEAN + "      image:\n      mounts: []\n      slurm: ~\n  storage:\n  defaults:\n",
    "quoted numbers": CLEAN.replace("gpus: 2", "gpus: '2'").replace("gpus: 8", 'gpus: "8"'),
    "exponents": CLEAN.replace('"0.0001"', "1e-4").replace("gpus: 2", "gpus: '2e0'"),
    "yes": CLEAN.replace("true", "yes").replace('"yes"', "yes"),
    "h100": CLEAN.replace("      gpu_type: H100", "      gpu_type: h100"),
    "units": CLEAN.replace("64Gi", "64 GiB").replace("90m", "1:30:00"),
    "keys in capitals": CLEAN.replace("kind: local", "Kind: Local").replace("time_limit", "TimeLimit"),
    "the project's prefix": CLEAN.replace("  runs:", "  p:runs:"),
    "a section as JSON": CLEAN.replace("{kind: local, emulate_gpus: 8}", """'{"emulate_gpus": 8}'"""),
    "args as one string": CLEAN.replace(ARGS, "--lr 0.0001 --name 'a b'"),
    "args in a block": CLEAN.replace(ARGS, '|\n        --lr 0.0001 \\\n        --name "a b"'),
    "args folded": CLEAN.replace(ARGS, ">\n        --lr 0.0001 \\\n        --name a\\ b"),
    "env as a list": CLEAN.replace(ENV, "[A=1, B=yes]"),
    "env as a list of mappings": CLEAN.replace(ENV, "[A: 1, {name: B, value: yes}]"),
    "env as a list over defaults": WITH_DEFAULTS.replace(ENV, "[A=1]") + "{A: 2, B: yes}",
    "env over a list in defaults": WITH_DEFAULTS.replace(ENV, "{A: 1}") + "[A=2, B=yes]",
}


def meaning(stack):
    assert stack.problems == []
    run = stack.runs["é"]
    return run.id, run.spec.protect, run.scheduling() | {"gpu_type": run.gpu_type.upper()}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(tmp_path, form):
    assert FORMS[form] != CLEAN
    assert meaning(plan_file(tmp_path, FORMS[form])) == meaning(plan_file(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("64Gi", "64", "Write it with a unit"),
        ("64Gi", "200G", "needs 200G of memory on 1 node and could never start: queue `q` holds 128Gi"),
        (ARGS, "[a, ~]", 'args[1]: this is empty. Remove it, or write ""'),
        (ARGS, "[2026-01-01]", "read this as a date"),
        (ARGS, "['--day=${{ day }}']\n      sweep: {day: [2026-01-01]}", "Pulumi read 2026-01-01 as a date"),
        (ARGS, "|\n        --lr 1 # the rate", "this comment would become arguments"),
        (ARGS, "--data C:\\data", "a backslash outside quotes would be lost"),
        (ENV, "{CUDA_VISIBLE_DEVICES: 0,1}", "put values with commas in quotes"),
        (ENV, "{A=1}", "no `NAME: value`"),
        (ENV, "[A=1, A=2]", "A is given twice"),
        (ENV, "{A: !env HOME}", "line 9: a tag (`!`) is not understood"),
        ("gpus: 2", "wait: COMPLETED", "Did you mean `completed`?"),
        ("gpus: 8, gpu_type: H100", "gpus: {H100: 4, h100: 4}", "a type is there twice"),
        ("config:", "storage: {d: {}}\nconfig:", "storage: this is not under `config`"),
        ("  queues:", "  p:queues: {}\n  queues:", "`p:queues` is the same key"),
        ("true\n", "true\n---\nconfig: {}\n", "line 17: what follows a second `---` is not read"),
        ("  runs:", "  runs:\n    1.1: {module: a}\n    1.10: {module: b}", "reads both 1.1 and 1.10 as `1.1`"),
        ("  runs:", "  runs:\n    b: {module: a, after: e\u0301}", "accents are encoded in another way"),
    ],
)
def test_each_mistake_is_named(tmp_path, old, new, message):
    (error,) = errors(plan_file(tmp_path, CLEAN.replace(old, new)))
    assert message in error


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (ARGS, "[True]", "Pulumi reads True as true"),
        (ARGS, "[12e345678, 1234e100]", "args[1]: Pulumi reads 1234e100 as the number"),
        (ARGS, "[--lr 0.1]", "passed as one argument"),
        (ARGS, "['{{ output }}']", "A substitution is written as in"),
        (ARGS, "['${{ output }']", "A substitution is written as in"),
        (ARGS, "--data $HOME/data", "no shell reads this"),
        (ARGS, "\u2014lr 0.1", "typographic"),
        (ARGS, "['${{ v }}']\n      sweep: {v: [3.9, 3.10]}", "reads 3.10 as the number 3.1"),
        (ENV, "{PATH: '/opt/bin:$PATH'}", "write `export NAME=...` in `setup`"),
        (ENV, "{HF_HOME: ~/hf}", "or `export NAME=~/...` in `setup`"),
        (ENV, "{CACHE: /tmp/$USER/triton}", "write `export NAME=...` in `setup`"),
        (ARGS, "['--dropout=${{ d }}']\n      sweep: {d: [0.1, 0.0, 1.0]}", "sweep.d[1]: Pulumi reads 0.0 as 0"),
        ("gpus: 2", "retries: 010", "reads 010 as the number 8"),
        ("gpus: 2", "packages: numpy torch", "pip gets this as one name"),
        ("module: train", "command: [python train.py]", "taken for the program's name"),
        ("é:", "1.10:", "reads the name 1.10 as `1.1`"),
        ("é:", "2026-01-01:", "reads the name 2026-01-01 as"),
        ("  runs:", "  other:storage: {d: {}}\n  runs:", "this project is `p`"),
    ],
)
def test_what_may_not_be_meant_gets_a_warning(tmp_path, old, new, message):
    (problem,) = plan_file(tmp_path, CLEAN.replace(old, new)).problems
    assert problem.warning and message in str(problem)


def test_ordinary_text_gets_no_warning(tmp_path):
    run = {"command": ["bash", "-c", "cd $HOME && echo ${{ output }}"], "args": ["--prompt", "a - b", "$5", "-1 2"]}
    run["packages"] = ["numpy >= 2", "a @ file:///a.whl", "b; python_version > '3' and os_name == 'posix'"]
    assert plan(tmp_path, {"runs": {"a": run}}).problems == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("  runs", "\truns"), "line 5: .* Indent with spaces"),
        (CLEAN.replace("a b", "${{ output }}"), r"line 8: .* Put text that holds \$\{\{ \}\} in quotes"),
        (CLEAN.replace("a b", '"C:\\data"'), "line 8: .* single quotes"),
        (CLEAN.replace("a b", "*all"), r"line 8: .* starts with `\*` in quotes"),
        (CLEAN.replace("a b", ".inf"), "line 8: .* Put it in quotes"),
        (CLEAN.replace("a b", str(2**63)), "line 8: .* Put it in quotes"),
        (CLEAN + "      gpus: 4", "line 16: the key `gpus` is there twice"),
        (CLEAN.replace("module: ", "module:\u00a0"), "no-break space"),
        (CLEAN.replace("module: ", "module\uff1a"), "full-width colon"),
        (f"```yaml\n{CLEAN}```", "line 1: .* Remove the ```"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("config: [runs]", "must hold keys with values"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_pulumi_refuses_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(TrainstackError, match=message):
        plan_file(tmp_path, content)


def test_a_secret_in_the_wrong_place_is_found_in_any_file_that_pulumi_reads(tmp_path):
    (error,) = errors(plan_file(tmp_path, FORMS["anchor used again"].replace('"1"', "{secure: abc}") + "---\n"))
    assert "Move it to `secrets`" in error


def test_the_project_s_file_gives_sections_and_its_suffix(tmp_path):
    project = "name: p\nconfig: {target: {value: {kind: slurm}}, 'pulumi:tags': {value: {a: b}}}"
    assert plan_file(tmp_path, "config: {runs: {a: {module: a}}}", project).target.kind == "slurm"
    assert plan_file(tmp_path, CLEAN, project).target.kind == "local"
    (tmp_path / "Pulumi.yaml").rename(tmp_path / "Pulumi.yml")
    assert Project.find(tmp_path).stack_file("s").name == "Pulumi.s.yml"


def test_quotes_make_anything_an_argument():
    assert RunSpec(command="""cut -d ';' "#" \\| 'a \\ b'""").command == ("cut", "-d", ";", "#", "|", "a \\ b")


def test_numbers_can_be_names():
    assert (RunSpec(module="a", after=1, mounts=2).after, RunSpec(trainer={"Workload": "mlp"}).entry) == (
        ("1",),
        "trainer",
    )


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"nodes": 1e9}, "at most 10,000"),
        ({"gpus": 10**9, "gpus_per_node": 1}, "at most 10,000 nodes"),
        ({"gpus": 10**9}, "nodes of 4,096 GPUs"),
        ({"processes_per_node": 10**9}, "at most 4,096"),
        ({"cpus_per_node": 1e300}, "at most"),
        ({"memory_per_node": "9" * 5000 + "G"}, "not a size"),
        ({"memory_per_node": "99999999P"}, "less than 8192Pi"),
        ({"time_limit": "9" * 5000 + "-1"}, "not a duration"),
        ({"args": ["é" * 60_001]}, "longer than 120,000 bytes"),
        ({"args": ["a"] * 200_000}, "more than 50,000 arguments"),
        ({"args": ["${{" * 10_000, *["a" * 100_000] * 10]}, "more than 1,000,000 bytes"),
        ({"module": None, "function": "a:b", "params": {"a": "x" * 2 * 10**6}}, "more than 1,000,000 bytes"),
        ({"sweep": dict.fromkeys("abcdefgh", tuple(range(100)))}, "a stack holds 10,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_past_a_limit_a_run_is_refused_quickly(tmp_path, run, message):
    start = time.process_time()
    (error,) = errors(plan(tmp_path, {"target": "slurm", "runs": {"a": {"module": "train", **run}}}))
    assert message in error and time.process_time() - start < 2


def test_a_run_at_the_limits_is_planned(tmp_path):
    run = {"module": "train", "nodes": 10_000, "gpus_per_node": 8, "args": ["a" * 120_000] * 8}
    assert plan(tmp_path, {"target": "slurm", "runs": {"a": run}}).problems == []


def test_sizes_count_with_what_is_substituted(tmp_path):
    storage = {"d": {"kind": "host", "path": "/" + "d" * 200}}
    run = {"module": "train", "mounts": "d", "env": {"A": "${{ storage.d }}" * 1000}}
    (error,) = errors(plan(tmp_path, {"target": "slurm", "storage": storage, "runs": {"a": run}}))
    assert "runs.a.env: this comes to 201,002 bytes" in error


def test_a_command_counts_towards_a_config_map(tmp_path):
    run = {"command": ["echo", *["训" * 30_000] * 6], "image": "a:1"}
    (error,) = errors(plan(tmp_path, {"target": {"kind": "volcano", **SETTINGS["volcano"]}, "runs": {"a": run}}))
    assert "do not fit a ConfigMap" in error


def nested(line):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {line.replace('*', f'*a{n}')}\n" for n in range(40))


@pytest.mark.parametrize("text", [nested("[*, *, *]"), nested("{<<: [*, *, *]}"), "a: " + "[" * 500], ids=len)
def test_a_file_that_expands_without_bound_is_refused_quickly(tmp_path, text):
    start = time.process_time()
    with pytest.raises(TrainstackError, match=r"1,000,000 keys and values|64 levels deep"):
        plan_file(tmp_path, text)
    with pytest.raises(TrainstackError, match=r"1,000,000 keys and values|64 levels deep"):
        read_config_file(tmp_path / "Pulumi.s.yaml")
    assert time.process_time() - start < 2


def test_the_manual_states_the_limits():
    table = re.search(r"## Limits\n(.*?)\n## ", (Path(__file__).parents[2] / "docs/stack-file.md").read_text(), re.S)[1]
    stated = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    stated |= {"files": snapshot.MAX_FILES, "snapshot_BYTES": snapshot.MAX_BYTES}
    for name, value in stated.items():
        assert (f"{value:,}" if value % 2**20 else f"{value // 2**20} MiB") in table, name
