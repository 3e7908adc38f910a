"""The folders that `gc` leaves because other runs need them."""

import json
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.targets("local")


def test_a_folder_stays_while_another_run_or_stack_needs_it(project, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes").touch()
    done = {"command": ["true"], "wait": "completed"}
    runs = {
        "source": done,
        "read": done,
        "fixed": done | {"output": str(mine)},
        "shared": done | {"output": str(tmp_path / "shared-output")},
        "s": {"command": ["echo", "${{ n }}"], "sweep": {"n": [1, 2]}, "wait": "completed"},
    }
    project.write(runs)
    project.up()
    first = project.status()
    other = project.other_stack("other")
    other.write({"b": {"command": ["sleep", "900"], "output": runs["shared"]["output"]}})
    other.up()
    reader = {"command": ["sh", "-c", "sleep 900", f"{first['read']['output']}/model.pt"]}
    project.write({"reader": reader})
    project.up()
    project.write({"reader": reader, "later": done | {"continue_from": first["source"]["id"]}})
    unrecorded = Path(first["s/n=1"]["output"])
    unrecorded = shutil.copytree(unrecorded, unrecorded.with_name(f"earlier-{unrecorded.name}"))
    (unrecorded / "records" / "owner.json").unlink()

    listed = project.trainstack("gc").splitlines()
    reasons = {
        "source": "run `later` has yet to go on from it",
        "read": "run `reader` names it in its settings",
        "fixed": "yours to delete",
        "shared": "is live in it",
    }
    for name, reason in reasons.items():
        assert reason in next(line for line in listed if line.startswith(first[name]["id"]))
    assert "Nothing was deleted" in project.trainstack("gc", "s", "fixed", "--yes", ok=False)

    printed = project.trainstack("pull", "s", "logs/node-0.log", "-o", "points")
    assert "Copied 2 files" in printed and f"for each point, such as {project.path / 'points'}/" in printed
    assert "\n2\n" in (project.path / "points" / "n=2" / "logs" / "node-0.log").read_text()
    project.up()
    assert "Deleted 4 folders" in project.trainstack("gc", "s", "source", str(unrecorded), "--yes")
    project.assert_no_changes()
    assert (mine / "notes").exists() and not unrecorded.exists()


def test_a_folder_stays_under_any_path_and_while_the_stack_file_goes_back_to_it(project, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")

    def write(folder, word):
        project.write({"a": {"command": ["true"], "output": f"{tmp_path}/{folder}/a"}, "b": project.probe("b", word)})

    project.finish("b")
    write("real", "first")
    project.up()
    project.trainstack("wait")
    first = project.status()
    write("link", "second")
    project.up()
    project.trainstack("wait")
    assert "run `a` has the same folder" in project.trainstack("gc", first["a"]["output"], "--yes", ok=False)
    write("link", "first")
    assert "may give it to run `b`" in project.trainstack("gc", first["b"]["id"], "--yes", ok=False)
    project.write({"c": {"command": ["cat", f"{first['b']['output']}/model.pt"]}})
    assert "run `c` names it" in project.trainstack("gc", first["b"]["id"], "--yes", ok=False)

    write("apart", "second")
    project.up()
    project.trainstack("wait")
    assert "Deleted 1 folder" in project.trainstack("gc", first["a"]["output"], "--yes")

    shutil.rmtree(project.status()["b"]["output"])
    shown = json.loads(project.trainstack("show", "b", "--json"))
    assert (shown["metrics"]["loss"], shown["tries"][0]["whole_job"]) == (0.25, False), "`wait` has noted its end"
