"""A run that fails on a file which was not shipped says so, wherever it runs."""

from tests.harness.repository import write_files


def test_the_failure_names_the_file_and_its_advice_mends_the_run(project):
    code = project.path / "src"
    write_files(code, {"train.bin": "", ".gitignore": "*.bin"})
    project.write({"a": {"code": "src", "command": "cat train.bin", "wait": "completed"}})
    advice = "add the line `!/train.bin` to .trainstackignore"
    assert advice in project.up(ok=False)
    assert advice in project.status()["a"]["reason"]
    write_files(code, {".trainstackignore": "!/train.bin"})
    project.up()
    assert project.status()["a"]["state"] == "completed"
