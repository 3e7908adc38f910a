"""Text arrives byte for byte through whatever shell or interpreter each renderer hands it to."""

import ast
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.unit.stacks import definition_of, errors, plan, plan_run
from trainstack import RunSpec
from trainstack.cli.render import standalone_script
from trainstack.planning.manifest import manifest
from trainstack.runs.model import Submission
from trainstack.spec import template
from trainstack.targets.airflow import dag
from trainstack.targets.slurm.script import script
from trainstack.targets.volcengine.payload import create_job_body
from trainstack_trainer.node.placement import substitute

PIECES = [
    *" '\"\\$`#;&|*?!~%{}()<>=\n\r\t\x85\u2028é训😀a-",
    "$$",
    "$(id)",
    "$HOME",
    "${{",
    "}}",
    "${{ output }}",
    "\nEND\n",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
PLAIN = TEXT.filter(lambda text: text and "${{" not in text)
"""For keys in which nothing is substituted."""
TEXTS = st.lists(TEXT, min_size=8, max_size=16).map(lambda texts: [*texts, *PIECES, "".join(PIECES)])
RECORD = """#!/bin/sh\nprintf '%s\\0' "$@" >"$0.argv"\n"""
some = settings(max_examples=20)
few = settings(max_examples=2, phases=[Phase.generate])  # Each starts the real launcher, with some fifty texts.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("é 'a' $b")


@pytest.fixture(scope="module")
def slurm(folder):
    """Stand-ins for Slurm's commands, and a job id for which the script tries a port that is ours."""
    for name, text in {"srun": RECORD, "module": RECORD, "scontrol": "#!/bin/sh\necho node1\n"}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "manifest.json").touch()
    with socket.socket() as held:
        for port in range(20000, 29000):
            with contextlib.suppress(OSError):
                held.bind(("127.0.0.1", port))
                break
        yield {"PATH": f"{folder}:{os.defpath}", "SLURM_JOB_ID": str(port - 20000), "TRAINSTACK_FILES": str(folder)}


def recorded(path):
    return path.read_bytes().decode().split("\0")[:-1]


@some
@given(PLAIN, PLAIN, PLAIN, st.sampled_from([None, "pyxis", "apptainer"]))
def test_the_sbatch_script(folder, slurm, first, second, third, container):
    python, image, output = f"/{first}", f"/{second}", f"{folder}/absent/{third}"
    run = {"module": "a", "python": python, "image": image, "slurm": {"modules": [first, second]}}
    target, planned = plan_run(folder, "slurm", run, python=python, container=container)
    subprocess.run(["bash", "-c", script(target, planned)], env=slurm | {"TRAINSTACK_OUTPUT": output}, check=True)
    between = {
        None: [],
        "pyxis": [f"--container-image={image}", f"--container-mounts={output}:{output}"],
        "apptainer": ["apptainer", "exec", "--bind", f"{output}:{output}", image],
    }[container]
    assert recorded(folder / "srun.argv")[4:] == [*between, python, f"{folder}/runtime.zip", f"{folder}/manifest.json"]
    assert recorded(folder / "module.argv") == ["load", first, second]


@some
@given(PLAIN)
def test_a_directive_is_one_word_or_is_refused(folder, text):
    stack = plan(folder, {"target": "slurm", "runs": {"a": {"module": "a", "slurm": {"constraint": text}}}})
    if errors(stack):
        assert re.search(r'["\\]', text) or not text.isprintable()
    else:
        (line,) = re.findall(r"^#SBATCH (--constraint.*)", script(stack.target, stack.runs["a"]), re.M)
        assert shlex.split(line, comments=True) == [f"--constraint={text}"]


def test_a_path_that_a_container_cannot_mount_is_refused(folder):
    run = {"module": "a", "image": "a:1", "output": "/runs/lr=1,seed=2"}
    (error,) = errors(plan(folder, {"target": {"kind": "slurm", "container": "pyxis"}, "runs": {"a": run}}))
    assert "pyxis cannot mount /runs/lr=1,seed=2" in error


def telling(folder, texts):
    """A run that writes down its arguments and variables, the second half of which `setup` exports."""
    own = Path(tempfile.mkdtemp(dir=folder))
    (own / "py 'thon $(x)").symlink_to(sys.executable)
    names = " ".join(f'"${kind}{index}"' for kind in "ES" for index in range(len(texts)))
    return {
        "command": ["sh", "-c", f"""printf '%s\\0' "$@" {names} >"$0" """, str(own / "told")],
        "args": template.escape(texts),
        "env": {f"E{index}": template.escape(text) for index, text in enumerate(texts)},
        "output": str(own / "out"),
    }, own


def told(own, texts, exported=False):
    return recorded(own / "told") == [*texts, *texts, *(texts if exported else [""] * len(texts))]


def through_sh(text, own, **variables):
    environment = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}", "TMPDIR": str(own), **variables}
    done = subprocess.run(["sh", "-c", text], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@few
@given(TEXTS)
def test_the_standalone_script_and_setup_lines(folder, texts):
    run, own = telling(folder, texts)
    run["setup"] = [f"export S{index}={shlex.quote(text)}" for index, text in enumerate(texts)]
    (own / "run.sh").write_text(standalone_script(plan_run(folder, "local", run, name=texts[-1])[1]))
    through_sh(f"sh {shlex.quote(str(own / 'run.sh'))}", own)
    assert told(own, texts, exported=True)


@few
@given(TEXTS)
def test_the_volcengine_command(folder, texts):
    run, own = telling(folder, texts)
    target, planned = plan_run(folder, "volcengine", run | {"python": str(own / "py 'thon $(x)")}, name=texts[-1])
    definition = definition_of(target, planned, folder)
    sent = create_job_body(Submission(definition, definition.handle(), ""))["RuntimeConfig"]
    place = {"MLP_ROLE_INDEX": "0", "MLP_WORKER_0_HOST": "127.0.0.1", "MLP_WORKER_0_PORT": "1"}
    through_sh(sent["Command"], own, **place, **{each["Name"]: each["Value"] for each in sent["Envs"]})
    assert told(own, texts)


@some
@given(PLAIN, PLAIN, TEXT)
def test_the_dag_s_python(folder, first, second, third):
    options = {"tags": [first], "owner": second, "worker_queue": first, "task": {"doc": {third: [third, None, 1e-4]}}}
    target, planned = plan_run(folder, "airflow", {"module": "a", "airflow": options}, name=second)
    assigned = [node for node in ast.parse(target.render([], [], [planned]).encode()).body if type(node) is ast.Assign]
    values = {
        node.targets[0].id: ast.literal_eval(node.value) for node in assigned[: len(dag.settings(target, planned))]
    }
    assert (values["TAGS"], values["EVERY_TASK"]) == (["trainstack", first], {"owner": second, "queue": first})
    assert values["NODE_TASKS"] == options["task"]


def as_the_kubelet_expands(word):
    return re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "a variable's value", word)


@settings(max_examples=4)
@given(st.sampled_from(["kubeflow", "volcano"]), TEXTS, PLAIN)
def test_a_pod_s_command_and_manifest(folder, kind, texts, plain):
    run = {"module": "a", "args": template.escape(texts), "python": f"/$(HOME)$${plain}"}
    target, planned = plan_run(folder, kind, run | {"kubernetes": {"annotations": {"a": texts[0], "b": texts[-1]}}})
    *_, config_map, job = yaml.load_all(target.render([], [], [planned]), yaml.CSafeLoader)
    node = job["spec"].get("trainer") or job["spec"]["tasks"][0]["template"]["spec"]["containers"][0]
    assert as_the_kubelet_expands(node["command"][0]) == run["python"]
    assert substitute(json.loads(config_map["data"]["manifest.json"])["args"], {"output": "/out"}) == texts
    assert [job["metadata"]["annotations"][key] for key in "ab"] == [texts[0], texts[-1]]


@settings(max_examples=50)
@given(TEXT, TEXT, TEXT, TEXT)
def test_what_is_substituted_is_not_read_again(folder, before, after, output, path):
    argument = f"{template.escape(before)} ${{{{ output }}}} ${{{{storage.d}}}} {template.escape(after)}"
    run = {"module": "a", "mounts": "d", "args": [argument]}
    stack = plan(
        folder, {"target": "slurm", "storage": {"d": {"kind": "host", "path": f"/{path}"}}, "runs": {"a": run}}
    )
    assert errors(stack) == []
    sent = json.loads(json.dumps(manifest(stack.runs["a"], variables={}, code={})))
    assert substitute(sent["args"], {"output": output}) == [f"{before} {output} /{path} {after}"]


@given(st.lists(TEXT.filter(lambda text: "${{" not in text), max_size=4))
def test_one_string_is_split_as_a_shell_quotes_it(words):
    assert RunSpec(module="a", args=shlex.join(words)).args == tuple(words)
