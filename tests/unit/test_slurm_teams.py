"""What is refused of a team on Slurm before the cluster is asked, and what is read from the site's answers."""

from types import SimpleNamespace

import pytest

from trainstack.common.errors import TrainstackError
from trainstack.common.names import Scope
from trainstack.planning.planner import Planner
from trainstack.planning.stack import plan_stack
from trainstack.targets import parse_target
from trainstack.targets.slurm import agent
from trainstack.targets.slurm.site import Partition, Site
from trainstack.targets.slurm.teams import enforcement, quota

SOUND = {"AccountingStorageTRES": "cpu,gres/gpu", "AccountingStorageEnforce": "associations,limits,qos"}


@pytest.fixture
def plan(tmp_path):
    def plan(target=(), **sections):
        config = {"target": {"kind": "slurm", **dict(target)}, **sections}
        return plan_stack(config, Planner(Scope("project", "test", tmp_path), False), parse_target)

    return plan


def errors(stack):
    return "\n".join(str(problem) for problem in stack.problems if not problem.warning)


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("root", {}, "above all others"),
        ("vision", {"members": ["ada,bob"]}, "a user's name"),
        ("vision", {"members": ["Account=lab"]}, "a user's name"),
        ("vision", {"borrow": 2}, "cannot take lent GPUs back"),
        ("vision", {"priorities": {"urgent": 1}}, "a second quota"),
        ("vision", {"slurm": {"confined": True}}, "confine"),
    ],
)
def test_what_slurm_cannot_do_of_a_team_is_refused(plan, name, keys, said):
    assert said in errors(plan(teams={name: {"gpus": 1, **keys}}))


def test_a_members_run_has_the_teams_account_and_qos_and_no_other(plan):
    run = {"command": ["true"]}
    stack = plan({"team": "vision"}, runs={"a": run})
    assert "#SBATCH --account=vision\n#SBATCH --qos=team-vision\n" in stack.target.render([], [], [stack.runs["a"]])
    assert "the team decides the qos" in errors(plan({"team": "vision", "qos": "long"}, runs={"a": run}))
    for keys in ({"slurm": {"account": "lab"}}, {"queue": "q"}):
        stack = plan({"team": "vision"}, queues={"q": {"existing": "long"}}, runs={"a": run | keys})
        assert "use its account and QOS" in errors(stack)


def test_render_gives_the_commands_that_make_a_team(plan):
    team = {"gpus": 4, "gpu_hours": 2, "members": ["ada"], "groups": ["lab"], "limits": {"max_time_limit": "90s"}}
    stack = plan(teams={"vision": team})
    text = stack.target.render([], [], [], list(stack.teams.values()))
    assert (
        "add qos team-vision GrpTRES=gres/gpu=4 GrpTRESMins=gres/gpu=120 MaxTRESPerJob=gres/gpu=-1 MaxWall=2 " in text
    )
    assert "add user ada Account=vision QOS=team-vision DefaultQOS=team-vision\n" in text and "group 'lab'" in text


@pytest.mark.parametrize(
    "setting",
    [
        {"AccountingStorageTRES": "cpu,gres/gpu:h100"},
        {"AccountingStorageEnforce": "none"},
        {"AccountingStorageEnforce": "associations,limits"},
        {"AccountingStorageEnforce": "associations,qos"},
    ],
)
def test_a_site_that_would_not_enforce_the_quota_is_refused(setting):
    enforcement.refuse_site_without_quotas(SOUND)
    with pytest.raises(TrainstackError, match=next(iter(setting))):
        enforcement.refuse_site_without_quotas(SOUND | setting)


@pytest.mark.parametrize(
    ("enforce", "spent", "time", "said"),
    [
        ("limits", 0, "0-05:00:00", None),
        ("limits", 540, "0-01:00:00", "1 of its 10 GPU-hours left, and the run may need 2. Slurm stops it"),
        ("safe", 540, "0-01:00:00", "It waits until the budget is renewed"),
        ("limits", 0, "0-06:00:00", "needs 12 GPU-hours and could never start"),
        ("limits", 700, "0-01:00:00", "0 of its 10 GPU-hours left, so the run waits"),
    ],
)
def test_a_run_is_compared_with_what_is_left_of_the_budget(enforce, spent, time, said):
    site, found = SimpleNamespace(config={"AccountingStorageEnforce": enforce}), []
    books = SimpleNamespace(team="v", qos={"GrpTRESMins": "gres/gpu=600"}, site=site, spent_gpu_minutes=lambda: spent)
    try:
        quota.check_budget(books, {"nodes": "1", "gres": "gpu:2", "time": time}, found.append)
    except TrainstackError as error:
        found.append(str(error))
    assert said in found[0] if said else not found


@pytest.mark.parametrize(
    ("wall", "partition_hours", "is_warned"),
    [
        ("", 4, True),
        ("", 5, False),
        ("", None, False),
        ("04:00:00", 4, False),
        ("04:30:00", 4, True),
        ("00:00:00", 4, True),
    ],
)
def test_the_time_limit_that_a_budget_implies_must_fit_the_partition(wall, partition_hours, is_warned):
    partition, found = Partition("a", max_seconds=partition_hours and partition_hours * 3600), []
    site = SimpleNamespace(config=SOUND, chosen_partitions=lambda _: [partition])
    qos = {"GrpTRESMins": "gres/gpu=600", "MaxWall": wall}
    books = SimpleNamespace(team="v", qos=qos, site=site, spent_gpu_minutes=lambda: 0)
    quota.check_budget(books, {"nodes": "1", "gres": "gpu:2"}, found.append)
    assert ["Set `time_limit: 4h`" in each for each in found] == [True] * is_warned


def test_a_quota_that_a_partition_replaces_caps_no_stack():
    every = {"ours": {"GrpTRES": "gres/gpu=4", "Flags": ""}, "wide": {"GrpTRES": "gres/gpu=64", "Flags": ""}}
    site = SimpleNamespace(config=SOUND, partitions={"a": Partition("a")})
    books = SimpleNamespace(site=site, every_qos=every)
    assert quota.qos_quota(books, "ours") == 4
    site.partitions["b"] = Partition("b", qos="wide")
    assert quota.qos_quota(books, "ours") is None
    every["ours"]["Flags"] = "OverPartQOS"
    assert quota.qos_quota(books, "ours") == 4


def test_the_gpus_of_a_node_count_once():
    listing = "a x gpu:8(S:0-1)\na y gpu:8(S:0-1)\nb x gpu:h100:2(S:0,1),gpu:1g.5gb:7,shard:gpu:40\nc z (null)\n"
    site = Site(SimpleNamespace(run=lambda *_: (0, listing + "d x gpu:2080:4\n", "")), "")
    assert site.gpus() == 21
    asked = [("x", None), ("y,z", None), ("x", "2080"), ("z", None), ("gone", None)]
    assert [site.most_gpus_on_a_node(*each) for each in asked] == [9, 8, 4, 0, None]


def test_a_group_has_the_users_whose_primary_group_it_is():
    found = agent.people(["root", "no such user"], ["root", "no such group"])
    assert (
        found["unknown"] == ["no such user"] and list(found["groups"]) == ["root"] and "root" in found["groups"]["root"]
    )
