"""Metrics that the real launcher finds in the log and the files of workers that know nothing of it."""

import json
import os
import signal

from trainstack_trainer.node import records
from trainstack_trainer.node.metric_lines import STARTED_OVER

MEGATRON = " [2026-01-01 00:00:00] iteration {0:8d}/     100 | consumed samples: 8 | lm loss: {0}.500000E+00 |"


def collected(run, node=0):
    path = records.collected_path(str(run.output), run.manifest["fingerprint"], node)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def curve(lines):
    return [(line.get("step"), line["loss"]) for line in lines if "loss" in line]


def test_a_run_without_metrics_gets_no_file(run):
    assert run.shell("echo no loss here").finish() == 0
    assert not records.collected_path(str(run.output), "abc123", 0).exists()


def test_a_line_that_every_rank_prints_is_collected_once(run):
    run.script("for step in 1, 2: print(f'step: {step}  loss:  {step}.5  tps: 5,762')")
    run.set(launcher="direct", processes_per_node=3)
    assert run.finish() == 0
    points = [{"step": 1, "loss": 1.5, "tps": 5762}, {"step": 2, "loss": 2.5, "tps": 5762}]
    assert collected(run) == [{"_try": 0, "_format": 1}, *points]


def test_the_last_rank_of_the_last_node_is_read_when_it_fails(run):
    run.script(f"if os.environ['RANK'] == '3': print({MEGATRON.format(7)!r}, end=''); sys.exit(3)")
    assert run.set(launcher="direct", nodes=2, processes_per_node=2).finish(1, {"T_TRY": "2"}) == 3
    point = {"step": 7, "total_steps": 100, "consumed_samples": 8, "loss": 7.5}
    assert collected(run, 1) == [{"_try": 2, "_format": 1}, point]


def test_a_slow_pattern_and_a_huge_line_cost_only_their_own_lines(run):
    run.script("print('at 1 got 0.5'); print('a' * 60); print('x' * 3_000_000); print('at 2 got nan')")
    assert run.set(metric_patterns=[r"(?P<slow>(a+)+)b", r"at (?P<step>\d+) got (?P<train_loss>\S+)"]).finish() == 0
    assert curve(collected(run)) == [(1, 0.5), (2, "nan")]
    assert run.log().count("is too slow on some lines") == 1


def test_the_log_names_the_patterns_that_found_nothing(run):
    patterns = [r"got (?P<loss>\S+)", r"got (?P<never>\\d)", r"(?P<word>got)"]
    assert run.shell("echo got 0.5", metric_patterns=patterns).finish() == 0
    assert [f"`{pattern}` found no number" in run.log() for pattern in patterns] == [False, True, True]


def test_a_killed_try_loses_nothing_and_nothing_is_collected_twice(run):
    table = run.output / "code-0" / "version_0" / "metrics.csv"
    table.parent.mkdir(parents=True)
    launcher = run.shell("printf 'step,train_loss\\n1,0.9\\n' > code-0/version_0/metrics.csv; sleep 600").start()
    run.until(lambda: curve(collected(run)))
    launcher.kill()
    launcher.wait()
    with table.open("a") as file:
        file.write("2,0.8\n")
    assert run.shell("printf 'step,train_loss\\n2,0.7\\n' > metrics.csv; exit 1").finish(env={"T_TRY": "1"}) == 1
    assert run.shell("true").finish(env={"T_TRY": "2"}) == 0
    assert collected(run) == [
        {"_try": 0, "_format": 1},
        {"step": 1, "loss": 0.9},
        {"step": 2, "loss": 0.8},
        {"_try": 1, "_format": 1},
        {"step": 2, "loss": 0.7},
    ]


def test_what_a_killed_try_left_does_not_hide_that_the_next_began_from_zero(run):
    assert run.shell("printf 'step,loss\\n1,0.9\\n50,0.5\\n' > metrics.csv; exit 1").finish() == 1
    with (run.output / "metrics.csv").open("a") as file:
        file.write("60,0.4\n")
    assert run.shell("echo 'iter 1: loss 0.9, time 1ms'").finish(env={"T_TRY": "1"}) == 0
    assert run.metrics()[STARTED_OVER] == 60


def test_another_fingerprints_rows_are_not_collected(run):
    assert run.shell("printf 'step,loss\\n1,0.9\\n' > metrics.csv; exit 1").finish() == 1
    assert run.shell("echo 2,0.8 >> metrics.csv", fingerprint="other").finish() == 0
    assert curve(collected(run)) == [(2, 0.8)]
    assert run.shell("echo 3,0.7 >> metrics.csv", fingerprint="abc123").finish() == 0
    assert curve(collected(run)) == [(1, 0.9), (3, 0.7)]


def test_fifos_loops_and_secrets_in_the_output_folder_do_no_harm(run):
    script = """
        os.mkfifo("events.out.tfevents.1")
        os.symlink(".", "loop")
        os.symlink("metrics.csv", "metrics.csv")
        os.makedirs("a/metrics.csv/b")
        open("a/events.out.tfevents.2", "wb").write(bytes(range(256)) * 2000)
        open("a/metrics.csv/b/metrics.csv", "w").write("step,loss,hunter2/x,pin\\n1,0.5,2,73914\\n")
    """
    assert run.script(script, secrets=["A", "B"]).finish(env={"A": "hunter2", "B": "73914"}) == 0
    assert collected(run)[1:] == [{"step": 1, "loss": 0.5, "[secret]/x": 2}]


def test_the_bar_gives_progress_while_the_run_goes_on_and_a_stop_loses_no_line(run):
    script = r"""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("\niter 9: loss 2.5, time 1.00ms")))
        print("\r  0%|  | 0/900 [00:00<?, ?it/s]\r  1%|  | 7/900 [00:01<02:07,  7.00it/s]", end="")
        time.sleep(600)
    """
    launcher = run.script(script).start()
    run.until(lambda: collected(run))
    assert collected(run)[1:] == [{"step": 7, "total_steps": 900}]
    os.kill(launcher.pid, signal.SIGTERM)
    assert launcher.wait() == 143
    assert curve(collected(run)) == [(9, 2.5)]
