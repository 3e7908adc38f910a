import json
import os
import subprocess
import zipfile
from pathlib import Path

from tests.harness.local_bed import LocalBed
from tests.install.user import REPOSITORY, User, install

PACKAGES = ("components/trainstack", "trainer/trainstack_trainer", "policy/trainstack_policy")
UP = "pulumi up --yes --policy-pack policy --policy-pack-config policy/limits.json"


def test_the_wheel_holds_our_three_packages_whole_and_nothing_else(wheel):
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *PACKAGES]
    sources = subprocess.check_output(listing, cwd=REPOSITORY, text=True).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path.partition("/")[2] for path in sources if (REPOSITORY / path).exists()}
    assert {"trainstack/cli/report/style.css", "trainstack/cli/template/dot-gitignore.in"} <= packed


def assert_trains_under_the_policies(user):
    user.run("trainstack init vision; cd vision; pulumi stack init local; trainstack doctor")
    origin = user.run("python3 -c 'import trainstack; print(trainstack.__file__)'")
    assert Path(origin.strip()).is_relative_to(user.venv)
    (user.folder / "tight.json").write_text(json.dumps({"gpu-quota": {"max_gpus_per_run": 1}}))
    with LocalBed(user.folder):
        assert "gpu-quota" in user.run(UP.replace("policy/limits.json", "../tight.json"), "vision", ok=False)
        user.run(UP, "vision")
    run = json.loads(user.run("trainstack status --json", "vision"))["llama"]
    assert (run["state"], run["metrics"]["step"]) == ("completed", 200) and run["metrics"]["loss"] < 3
    assert "<style>" in user.run("trainstack report -o page.html; cat page.html", "vision")


def test_from_a_wheel_on_a_machine_without_pulumi(wheel, tmp_path):
    user = User(tmp_path, install(tmp_path / "venv", f"{wheel}[torch,pulumi-cli]"))
    # With the machine's own settings for reaching conda-forge.
    fetching = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    subprocess.run([user.venv / "bin" / "trainstack", "install-pulumi"], env=user.environment | fetching, check=True)
    assert_trains_under_the_policies(user)


def test_from_a_git_url_on_a_machine_with_pulumi(tmp_path):
    """This installs the last commit, not the working tree."""
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=REPOSITORY, text=True).strip()
    user = User(tmp_path, install(tmp_path / "venv", f"trainstack @ git+{REPOSITORY.as_uri()}@{commit}"))
    user.bring_pulumi()
    user.run("trainstack init vision; cd vision; pulumi stack init other")
    config = {"runs": {"a": {"command": ["echo", "hello"], "wait": "completed"}}}
    with (tmp_path / "vision" / "stacks" / "Pulumi.other.yaml").open("a") as file:
        print(f"config: {json.dumps(config)}", file=file)
    with LocalBed(user.folder):
        assert "hello" in user.run(f"{UP} --skip-preview; trainstack logs a", "vision")
