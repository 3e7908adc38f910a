"""Teams on the real Slurm, tried as their members. `nobody` has the account `lab` already, and the others have none."""

import json
import os
import subprocess
import threading
from dataclasses import replace

import pytest

from tests.harness.slurm_bed import slurm, spy_on
from tests.harness.waiting import eventually
from trainstack.targets.slurm.target import SlurmTarget
from trainstack.targets.slurm.teams.model import TeamInputs
from trainstack.targets.slurm.teams.resource import SlurmTeam

pytestmark = pytest.mark.targets("slurm")


def sbatch(user, *options):
    """The job's id, or what Slurm says against it."""
    words = ["setpriv", f"--reuid={user}", "sbatch", "--parsable", "--output=/dev/null", *options, "--wrap=sleep 300"]
    done = subprocess.run(words, cwd="/", capture_output=True, text=True)
    return (done.stdout or done.stderr).strip()


def shown(job, fields="%T %r"):
    return slurm("squeue", "--noheader", f"--jobs={job}", f"--format={fields}").strip()


def sacctmgr(command):
    """Its rows, sorted, because the accounting lists them in no fixed order."""
    return sorted(slurm("sacctmgr", "--immediate", "-nP", *command.split()).split())


def end_jobs(account):
    slurm("scancel", f"--account={account}")
    live = ("sacct", "--allusers", "-nX", f"--accounts={account}", "--format=State")
    eventually(lambda: not slurm("squeue", "--noheader", f"--account={account}"), "the jobs to end")
    eventually(lambda: "RUNNING" not in slurm(*live), "the accounting to hear of it")


def test_slurm_holds_members_to_the_quota_from_the_first_up_to_destroy(project):
    vision, speech = (f"{name}{project.bed.owner}" for name in ("vision", "speech"))
    limits = {"max_gpus_per_run": 3, "max_time_limit": "1h"}
    teams = {
        vision: {"members": ["root", "nobody"], "groups": ["daemon"], "gpus": 4, "gpu_hours": 100, "limits": limits},
        speech: {"members": ["bin"], "gpus": 80},
    }
    project.write(teams=teams)
    said = project.pulumi("up", "--yes")
    assert "nobody in lab" in said and "nobody (lab)" in said and f"{speech} 80" in said and "it has 80" in said

    first = sbatch("daemon", "--gres=gpu:3")
    eventually(lambda: shown(first, "%T %a %q") == f"RUNNING {vision} team-{vision}", "a plain job to join the team")
    asks = ("--gres=gpu:fake:2", "--gpus=2", "--gpus-per-node=2", "--exclusive")
    waiting = [sbatch("nobody", f"--account={vision}", ask) for ask in asks]
    eventually(lambda: {shown(job) for job in waiting} == {"PENDING QOSGrpGRES"}, "the others to wait for the quota")
    for options, refusal in {
        "--qos=normal": "Invalid qos",
        f"--qos=team-{speech}": "Invalid qos",
        f"--account={speech}": "Invalid account",
        "--account=lab": "Invalid account",
        "--gpus=4": "QOSMaxGRESPerJob",
        "--time=61": "QOSMaxWallDurationPerJobLimit",
    }.items():
        assert refusal in sbatch("daemon", options)
    assert "Invalid qos" in sbatch("nobody", f"--qos=team-{speech}")

    member = project.other_stack("member")
    member.write({"a": member.probe("a", gpus=5)}, target={"team": vision})
    assert f"needs 5 GPUs and could never start: QOS team-{vision} allows 4" in member.preview(ok=False)

    member.write({"a": member.probe("a", gpus=2)}, target={"team": vision})
    said = member.trainstack("doctor")
    assert f"{vision} has 4 GPUs" in said and "TaskPlugin=task/cgroup" in said
    member.up()

    sacctmgr(f"modify qos team-{vision} set GrpTRESMins=gres/gpu=9000 Flags-=NoDecay")
    sacctmgr(f"modify user where name=nobody account={vision} set qos+=normal")
    teams[vision]["groups"] = []
    project.write(teams=teams)
    assert f"{first} of daemon (running)" in project.up("--refresh")
    assert sacctmgr(f"show qos team-{vision} format=GrpTRESMins,Flags") == [
        "gres/gpu=6000|DenyOnLimit,OverPartQOS,NoDecay"
    ]
    assert "Invalid qos" in sbatch("nobody", f"--account={vision}", "--qos=normal")
    assert "SubmitJobsLimit" in sbatch("daemon") and shown(first, "%T") == "RUNNING"

    sacctmgr(f"modify qos team-{vision} set GrpTRESMins=gres/gpu=0")
    member.await_reason("a", "waits for its budget")

    assert f"{waiting[0]} of nobody (pending)" in project.destroy(ok=False)
    end_jobs(vision)
    project.destroy()
    assert project.bed.owner not in " ".join(sacctmgr("show qos format=Name") + sacctmgr("show account format=Account"))
    assert slurm("sacct", "--allusers", "-nXP", f"--jobs={first}", "--format=Account,User").split() == [
        f"{vision}|daemon"
    ]


def test_an_account_that_was_there_is_left_as_it_was_and_only_an_administrator_may_make_a_team(project):
    name = f"old{project.bed.owner}"
    sacctmgr(f"add account {name},{name}-home Cluster=test Description=theirs QOS=normal,long")
    sacctmgr(f"add user games Account={name}-home Cluster=test")
    sacctmgr(f"add user games,man Account={name} Cluster=test Fairshare=7")

    def books():
        fields = "Account,User,QOS,DefaultQOS,Share,GrpSubmitJobs"
        return sacctmgr(f"show assoc accounts={name} format={fields}"), sacctmgr(
            "show user games format=DefaultAccount"
        )

    before, team = books(), {"members": ["games", "lp"], "gpus": 2}
    project.write(teams={name: team})
    said = project.up()
    assert "keep their other QOSs, outside its quota: games" in said and "the quota does not hold: man" in said

    project.pulumi(
        "state", "delete", "--yes", next(r["urn"] for r in project.resources() if r["type"].endswith("slurm:Team"))
    )
    project.write(teams={name: team | {"slurm": {"confine": True}}})
    project.up()
    assert shown(sbatch("games", "--gpus=1"), "%a %q") == f"{name} team-{name}"
    assert "Invalid qos" in sbatch("games", "--qos=long")
    end_jobs(name)
    project.up("--refresh", "--expect-no-changes")
    project.destroy()
    assert books() == before
    sacctmgr("delete user games,man")

    project.environment |= {"LOGNAME": "nobody"}
    spy_on(project, "sacctmgr", f'SLURM_CONF={os.environ["SLURM_CONF"]} exec setpriv --reuid=nobody "$real" "$@"')
    assert "Only Slurm's administrators may make or change a team, and nobody is none" in project.preview(ok=False)


def test_over_ssh_the_policies_count_a_members_runs_as_the_quota_until_they_leave_the_team(project):
    name, login = f"far{project.bed.owner}", {"host": "login", "ssh_config": os.environ["TEST_SSH_CONFIG"]}
    project.write(teams={name: {"members": ["root"], "gpus": 2}}, target=login)
    project.up()
    member = project.other_stack("member")
    (member.path / "limits.json").write_text('{"gpu-quota": {"max_gpus_per_stack": 2}, "queue-required": "mandatory"}')
    flags = "--policy-pack", "policy", "--policy-pack-config", "limits.json"
    runs = {key: member.probe(key, gpus=2) for key in "ab"}
    member.write(runs, target=login | {"team": name})
    member.up(*flags)

    def queue():
        return json.loads(project.trainstack("queues", "--json", stderr=subprocess.PIPE))[name]

    eventually(lambda: (found := queue())["used"] == found["waiting"] == found["gpus"] == 2, "the team to be full")
    member.write(runs, target=login)
    said = member.preview(*flags, ok=False)
    assert "can hold 4 GPUs" in said and "let through" not in said
    member.destroy()
    end_jobs(name)
    project.destroy()


def test_members_leave_and_come_back_and_a_drained_team_holds_no_gpus(bed):
    name, resource, state = f"turn{bed.owner}", SlurmTeam(), {}
    team = TeamInputs(connection=SlurmTarget().connection(), name=name, ledger=bed.owner, gpus=2)
    sacctmgr(f"add account {name} Cluster=test")
    sacctmgr(f"add user news Account={name} Cluster=test")

    def update(**keys):
        state["inputs"] = resource.resolve(replace(team, **keys), state.get("inputs"), lambda _: None)
        state["outputs"] = resource.apply(state["inputs"], state.get("outputs"), threading.Event())

    update(members=("news", "uucp"))
    job = sbatch("uucp", "--gpus=2")
    eventually(lambda: shown(job, "%T") == "RUNNING", "the job to start")
    update(state="drain")
    assert "Invalid qos" in sbatch("news", f"--qos=team-{name}") and "SubmitJobsLimit" in sbatch("uucp")
    eventually(lambda: shown(job, "%T") == "PENDING", "the job to be requeued")
    assert resource.read(**state) == state["inputs"] and state["inputs"].leaving == ("uucp",)

    update(members=("news", "uucp"))
    assert sbatch("news", f"--qos=team-{name}").isdigit() and sbatch("uucp").isdigit()
    end_jobs(name)
    resource.delete(**state, keep=())
    assert sacctmgr(f"show assoc accounts={name} format=User,QOS") == ["news|normal", "|normal"]
    sacctmgr("delete user news")
