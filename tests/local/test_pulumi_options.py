"""Targeted updates and resource options: nothing of ours stops a job that the engine would keep."""

import textwrap

import pytest

pytestmark = pytest.mark.targets("local")

PREAMBLE = """
import pulumi
from pulumi import ResourceOptions
from trainstack import Sweep, TrainingRun

def probe(name, *args, **keys):
    return TrainingRun(name, code="src", script="probe.py", launcher="direct", args=[{shared!r}, name, *args], **keys)

def old_style(**options):
    def transformation(args):
        return pulumi.ResourceTransformationResult(args.props, args.opts.merge(ResourceOptions(**options)))
    return ResourceOptions(transformations=[transformation])

def new_style(**options):
    def transform(args):
        return pulumi.ResourceTransformResult(args.props, args.opts.merge(ResourceOptions(**options)))
    return ResourceOptions(transforms=[transform])
"""
SHARED_RESOURCES = ("--target", "**:Ledger::*", "--target", "**:Snapshot::*")


def write(project, body):
    project.write()
    project.write_program(PREAMBLE.format(shared=project.bed.shared_on_nodes) + textwrap.dedent(body))


def urn(project, ending):
    return next(each["urn"] for each in project.resources() if each["urn"].endswith(ending))


def stopped(project):
    return sorted(event["name"] for event in project.events("stopped"))


def test_a_targeted_update_changes_only_its_runs(project):
    left_out = 'probe("never", wait="running"); Sweep("nor", sweep={"n": [1]}, command=["${{ n }}"], after=["never"])'
    write(project, f'probe("a"); probe("b"); probe("c"); {left_out}')
    project.up(*SHARED_RESOURCES, "--target", "**::a", "--target", "**::b", "--target", "**::c")
    project.await_starts(None, 3)
    exported = project.outputs()["runs"]
    assert exported["a"]["gpus"] == 0 and not exported.get("nor/n=1")

    write(project, 'probe("a"); probe("b"); probe("c")')
    project.edit_code(2)
    printed = project.up("--target", urn(project, "TrainingRun::a"), "--target-dependents", ok=False)
    assert f"--target '{urn(project, ':Snapshot::src')}'" in printed and stopped(project) == []

    project.up(*SHARED_RESOURCES, "--target", "**::a")
    assert [start["version"] for start in project.await_starts("a", 2)] == [1, 2]

    write(project, 'probe("a"); probe("b")')
    # Pulumi itself objects, once it has updated the ledger, that a resource which depends on that has been removed.
    assert "not specified in --target" in project.up("--target", "**:Ledger::*", ok=False)
    assert stopped(project) == ["a"] and project.is_alive("b") and project.is_alive("c")

    project.up()
    assert [start["version"] for start in project.await_starts("b", 2)] == [1, 2]
    assert stopped(project) == ["a", "b", "c"] and not project.starts("never")


def test_a_job_that_a_transform_or_the_state_keeps_lives_on(project):
    staying = 'probe("stays", opts=new_style(retain_on_delete=True))\n'
    write(
        project,
        staying
        + 'probe("retained", opts=old_style(retain_on_delete=True))\n'
        + 'probe("protected", opts=new_style(protect=True))\n'
        + 'probe("by-hand"); probe("plain")',
    )
    project.up()
    project.await_starts(None, 5)
    project.command("pulumi", "stack", "export", "--file", str(exported := project.path / "state.json"))
    by_hand = f'"urn": "{urn(project, ":Job::by-hand")}",'
    exported.write_text(exported.read_text().replace(by_hand, f'{by_hand} "protect": true,'))
    project.pulumi("stack", "import", "--file", str(exported))  # As `pulumi state protect` does in later releases.

    write(project, staying)
    assert "protect" in project.command("pulumi", "up", "--yes", "--skip-preview", ok=False)  # The selected stack.
    assert stopped(project) == ["plain"]

    project.pulumi("state", "unprotect", "--all", "--yes")
    project.command("pulumi", "stack", "unselect")
    project.command("pulumi", "-C", str(project.path), "up", "-yfs", project.stack, cwd=project.path.parent)
    assert stopped(project) == ["by-hand", "plain", "protected"]

    project.destroy()
    assert project.is_alive("retained") and project.is_alive("stays")


def test_outputs_of_other_runs_and_changes_that_cannot_be_ignored(project):
    def declare(version, last):
        program = f"""
            first = probe("first", {version!r}, wait="completed")
            root = first.output.apply(lambda _: {str(root)!r})
            probe("second", first.metrics["loss"], target={{"kind": "local", "root": root}})
            {last}
        """
        write(project, program)

    root = project.bed.shared / "elsewhere"
    project.finish("first")
    live = 'live = probe("live", opts=new_style(retain_on_delete=True))'
    declare("1", live)
    project.up()
    assert project.await_starts("second")[0]["output"].startswith(f"{root}/")
    assert "not-yet-known" not in project.state_file.read_text()

    declare("2", live)
    assert "may become a new run" in project.pulumi("up", "--yes")
    assert len(project.starts("first")) == 2 and len(project.starts("second")) == 1

    declare("2", f'{live}; probe("early", live.checkpoint, after=[live])')
    assert "Give that run `wait: completed`" in project.up("--refresh", ok=False)

    declare("2", 'probe("live", "more", opts=ResourceOptions(ignore_changes=["args"]))')
    printed = project.up(ok=False)
    assert "`args` has changed" in printed and "`frozen`" in printed
    assert stopped(project) == [] and not project.starts("early")

    write(project, "")  # With the last run the ledger goes too, and must still leave the retained job.
    project.up()
    assert stopped(project) == ["second"] and project.is_alive("live")
    assert not any("trainstack:" in each["type"] for each in project.resources())


def test_a_large_program_can_still_log_and_an_unused_provider_is_named(project):
    write(
        project,
        """
        provider = pulumi.ProviderResource("trainstack", "mine")
        for number in range(50):
            last = probe(f"run-{number}", suspend=True)
        probe("with-provider", suspend=True, opts=ResourceOptions(providers=[provider]))
        pulumi.log.debug("a line of my own")
        last.gpus.apply(lambda gpus: pulumi.log.info(f"the last has {gpus} GPUs"))
        """,
    )
    printed = project.preview("--debug")
    assert "a line of my own" in printed and "the last has 0 GPUs" in printed
    assert "the provider in its `opts` is not used" in printed
