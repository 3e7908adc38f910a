"""Many forms in one real preview: Pulumi and `trainstack render` must read them alike."""

import json
import subprocess

from tests.harness.project import Project, isolated_environment
from tests.unit.stacks import NAMES

FORMS = """\
shared: &shared {code: my cöde, script: 训练 1.py, gpus: "1", gpu_type: h100, queue: Équipe, protect: no}
numbers: [&n 1, &n 2]
config:
  x-slow: &slow {time_limit: 1:30:00, gpus: 2}
  storage:
  defaults: {env: [A=1, B=2]}
  queues:
    Équipe: {gpus: 4, gpu_type: H100, memory: 64Gi}
  runs:
    merged: {<<: [*slow, *shared], retries: *n, memory_per_node: 64G, image: , env: {B: yes}}
    string:
      <<: *shared
      args: >
        --lr 1e-4 \\
        --name 'a b'
    scalars:
      <<: *shared
      args: [08, 0o17, 0B11, 1_0.5, +1, -0.0, 1., .5, 1E400, 1e21, 1e20, 123456789012345678901234, 0x_, 1__0, ._5]
      env: {C: !!str 1.10, D: on, E: <<, F: 2026-13-45, G: 1.2.3, H: FALSE}
    1.10: *shared
    True: *shared
    2026-01-01: *shared
    2026-01-01T10:00:00.50+02:00: *shared
"""
LIMITS = '{\r\n"gpu-quota": {"gpu_types": {"H100": {"max_gpus_per_stack": 4e0}}}, "all": "mandatory",\r\n'
LIMITS += '"time-limit-required": "disabled"}'


def test_pulumi_and_render_agree_on_a_file_in_every_form(tmp_path):
    project = Project(tmp_path / "Mes expériences", isolated_environment(tmp_path), None, "Big_Stack.v2")
    project.create()
    (project.path / "my cöde").mkdir()
    (project.path / "my cöde" / "训练 1.py").touch()
    with (project.path / "Pulumi.yaml").open("a") as settings:
        settings.write("config: {target: {value: {emulate_gpus: 4}}}\n")
    names = "".join(f"    {json.dumps(name, ensure_ascii=False)}: *shared\n" for name in NAMES)
    text = f"{project.stack_file.read_text()}{FORMS}{names}---\n"
    project.stack_file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ("--policy-pack", "policy", "--policy-pack-config", "my limits.json")

    (project.path / "my limits.json").write_text(LIMITS, encoding="utf-8-sig")
    assert "Save it as UTF-8 without one" in project.preview(*flags, ok=False)
    (project.path / "my limits.json").write_text(LIMITS)
    printed = project.preview(*flags)

    rendered = json.loads(project.trainstack("render", stderr=subprocess.PIPE))["runs"]
    assert len({run["id"] for run in rendered.values()}) == len(NAMES) + 7
    assert [name for name, run in rendered.items() if f'"{run["id"]}"' not in printed] == []
    assert rendered["string"]["manifest"]["args"] == ["--lr", "1e-4", "--name", "a b"]
    assert rendered["merged"]["manifest"]["env"] == {"A": "1", "B": "yes"}
    assert {"retries": 2, "gpus_per_node": 2, "memory_per_node": "64G"}.items() <= rendered["merged"][
        "scheduling"
    ].items()
    assert "Pulumi reads the name 1.10 as `1.1`" in printed
