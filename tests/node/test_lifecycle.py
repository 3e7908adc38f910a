import json
import os
import signal
import sys
import textwrap

import psutil
import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")

GRACEFUL = """
    def save(*_):
        time.sleep(0.2)
        print("saved")
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    print("ready")
    time.sleep(600)
"""


def started(run, **options):
    node = run.start(**options)
    run.until(lambda: any(line.endswith("ready") for line in run.lines()))
    return node


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopped_node_lets_workers_save_and_is_not_completed(run, number):
    node = started(run.script(GRACEFUL))
    assert run.record().state == "running"
    node.send_signal(number)
    assert node.wait() == 143
    assert (run.record().state, run.lines()) == ("stopped", ["ready", "saved"])
    assert not list(run.scratch.iterdir())


def test_the_grace_covers_a_program_under_a_shell(run):
    run.script(GRACEFUL).shell(f'"{sys.executable}" "{run.folder}/train.py"; true')
    node = started(run)
    node.terminate()
    assert node.wait() == 143
    assert "saved" in run.lines()


LOADER = """
    import torch
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, collate_fn=sum))
    next(batches)
    print("ready")
    while not stop:
        time.sleep(0.01)
    time.sleep(0.3)
    print("saved at", [next(batches) for _ in range(5)][-1])
"""


def test_a_script_with_a_data_loader_finishes_its_save(run):
    node = started(run.script(LOADER))
    node.terminate()
    assert (node.wait(), run.lines()[-1]) == (143, "saved at 5")


@pytest.mark.parametrize("line", ["exec {}", "{}; true", "trap : TERM; {}; true", "sh -c '{}; true' | tee copy"])
def test_a_program_under_shells_keeps_its_helpers_while_it_saves(run, line):
    source = """
        helper = subprocess.Popen(["sleep", "600"])
        def save(*_):
            time.sleep(0.2)
            print("saving")
            json.dump(helper.poll(), open("helper", "w"))
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        print("ready")
        time.sleep(600)
    """
    run.script(source, stop_grace_seconds=600).shell(line.format(f'"{sys.executable}" "{run.folder}/train.py"'))
    node = started(run)
    node.terminate()
    assert (node.wait(), run.read("helper")) == (143, None)


def test_the_ranks_that_a_script_has_started_get_sigterm_once_it_has_ended(run):
    (run.folder / "rank.py").write_text("import signal, sys, time\n" + textwrap.dedent(GRACEFUL))
    node = started(run.script(f"subprocess.run([sys.executable, {str(run.folder / 'rank.py')!r}])"))
    node.terminate()
    assert (node.wait(), run.lines()) == (143, ["ready", "saved"])


def test_a_worker_that_ignores_sigterm_is_killed(run):
    node = started(run.shell("trap '' TERM; echo ready; sleep 600", stop_grace_seconds=0.1))
    descendants = psutil.Process(node.pid).children(recursive=True)
    node.terminate()
    assert node.wait() == 143
    assert all(map(is_gone, descendants))


def test_setup_can_be_stopped(run):
    node = started(run.shell("echo trained", setup=["echo ready", "sleep 600"], stop_grace_seconds=1))
    node.terminate()
    assert node.wait() == 143
    assert "trained" not in run.lines()


def test_a_signal_to_all_of_a_job_s_processes_is_a_stop(run):
    node = started(run.shell("echo ready; exec sleep 600"))
    (worker,) = psutil.Process(node.pid).children()
    node.send_signal(signal.SIGSTOP)
    worker.terminate()
    run.until(lambda: is_gone(worker))
    node.terminate()
    node.send_signal(signal.SIGCONT)
    assert node.wait() == 143
    assert run.record().state == "stopped"


def test_the_end_of_the_lifeline_stops_the_node(run):
    reader, writer = os.pipe()
    source = f"""
    assert "TRAINSTACK_LIFELINE_FD" not in os.environ and not os.path.exists("/dev/fd/{reader}"){GRACEFUL}"""
    node = started(run.script(source), env={"TRAINSTACK_LIFELINE_FD": str(reader)}, pass_fds=[reader])
    os.close(reader)
    os.close(writer)
    assert node.wait() == 143
    assert "saved" in run.lines()


def test_a_dead_rank_stops_its_peers_and_a_later_stop_does_not_hide_it(run):
    source = """
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lambda *_: (os.kill(os.getppid(), signal.SIGTERM), sys.exit(3)))
            open("ready", "w")
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        print(*range(30), sep="\\n", end="")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run.script(source, launcher="direct", processes_per_node=2).finish() == 137
    record = run.record()
    assert (record.state, record.rank, record.error) == ("failed", 1, "rank 1 was killed by SIGKILL")
    assert record.last_lines == tuple(map(str, range(10, 30)))
    assert record.started <= record.failed_at <= record.ended


@linux_only
def test_daemons_do_not_outlive_the_node(run):
    source = "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    assert run.script(source, setup=["sleep 600 & echo $!"]).finish() == 0
    assert [psutil.pid_exists(int(pid)) for pid in run.lines()] == [False, False]


@linux_only
def test_workers_die_with_a_killed_launcher(run):
    node = started(run.shell("echo ready; exec sleep 600"))
    (worker,) = psutil.Process(node.pid).children()
    node.kill()
    run.until(lambda: is_gone(worker))


def test_a_run_is_repeated_only_until_every_node_has_completed(run):
    run.shell("echo trained", nodes=2)
    assert [run.finish(node) for node in (0, 0, 1, 0)] == [0, 0, 0, 0]
    assert run.lines() == ["trained", "trained"]
    assert "already completed" in run.stdout


def test_success_that_cannot_be_recorded_is_a_failure(run):
    assert run.shell("rm -r records; touch records").finish() == 1
    assert "cannot record completion" in run.log()


def test_the_termination_log_is_short_and_has_the_metrics(run):
    source = """
        print(json.dumps({"huge": "x" * 5000, "loss": 0.5}), file=open(os.environ["TRAINSTACK_METRICS"], "a"))
        print(*["é" * 900] * 30, "the end", sep="\\n")
        sys.exit(5)
    """
    path = run.folder / "termination"
    assert run.script(source, run="中" * 3000).finish(env={"TRAINSTACK_TERMINATION_LOG": str(path)}) == 5
    assert path.stat().st_size <= 4000
    message = json.loads(path.read_text())
    assert (message["exit_code"], message["metrics"], message["last_lines"][-1]) == (5, {"loss": 0.5}, "the end")


def test_another_fingerprint_s_metrics_do_not_count(run):
    def report(fingerprint, line, code):
        run.shell(f"echo '{line}' >>metrics.jsonl; exit {code}", fingerprint=fingerprint).finish()
        return run.metrics()

    assert report("aa", '{"first": 1}', 1) == {"first": 1}
    assert report("aa", '{"resumed": 1}', 1) == {"first": 1, "resumed": 1}
    assert report("bb", '{"other": 1}', 0) == {"other": 1}
    assert report("aa", '{"back": 1}', 0) == {"back": 1}
    assert run.set(fingerprint="bb").metrics() == {"other": 1}
