"""The detached process that takes one job through its queue, its tries and its time limit."""

import os
import select
import signal
import sys
import time
from pathlib import Path

from trainstack.common.errors import TrainstackError
from trainstack.targets.local.admission import Grant, admit
from trainstack.targets.local.gang import Gang
from trainstack.targets.local.spool import WITHDRAWN, JobFolder, Spool
from trainstack.targets.submission import time_limit
from trainstack_trainer.node.processes import become_subreaper, kill_children

_TICK_SECONDS = 0.25


class Supervisor:
    def __init__(self, spool: Spool, job: JobFolder, alive: int) -> None:
        self._spool, self._job, self._alive = spool, job, alive
        self._signalled = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        self._woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal that has a handler wakes us.

    def run(self) -> None:
        try:
            grant = self._wait_for_room()
            state, reason = self._train(grant) if grant else self._stop_request() or ("cancelled", "")
        except (TrainstackError, OSError) as error:
            kill_children()
            state, reason = "failed", f"the local scheduler could not go on: {error}"
        self._job.set_status(state=state, reason=reason)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def _stop_request(self) -> tuple[str, str] | None:
        """The state and reason to record, if the job is to stop."""
        if self._signalled:
            return "cancelled", "its supervisor was told to stop"
        return (WITHDRAWN, "") if self._job.is_told_to_stop() else None

    def _wait_for_room(self) -> Grant | None:
        told = None
        while not self._stop_request():
            answer = admit(self._spool, self._job)
            if isinstance(answer, Grant):
                return answer
            if answer != told:
                self._job.set_status(state="queued", reason=answer.reason, for_devices=answer.for_devices)
                told = answer
            _report_started()
            # Each look reads every job, so those far back in the line look less often.
            until = time.monotonic() + min(0.2 * (1 + answer.ahead), 20)
            while time.monotonic() < until and not self._stop_request():
                time.sleep(0.2)
        return None

    def _train(self, grant: Grant) -> tuple[str, str]:
        """A retry keeps the job's GPUs and its room in the queue."""
        while True:
            status = self._job.status()
            self._job.set_status(tries=status["tries"] + 1)
            _report_started()
            gang = Gang(self._job, grant, status["tries"], self._alive)
            interruption = self._watch(gang)
            gang.stop()
            failure = gang.failure()
            if failure is None:
                return "completed", ""
            if interruption:
                return interruption
            failures, retries = status["failures"] + 1, self._job.request()["scheduling"]["retries"]
            self._job.set_status(failures=failures, reason=f"retry {failures} of {retries}, after {failure}")
            if failures > retries:
                return "failed", failure

    def _watch(self, gang: Gang) -> tuple[str, str] | None:
        started, next_look, scheduling = time.monotonic(), 0.0, self._job.request()["scheduling"]
        while not gang.is_over():
            if request := self._stop_request():
                return request
            if (elapsed := time.monotonic() - started) >= next_look:
                # `up` may change the limit. A spool that is away for a while stops no run.
                scheduling, next_look = self._job.request().get("scheduling") or scheduling, elapsed + 0.5
                if elapsed >= time_limit(scheduling):
                    return "failed", f"it reached its time limit of {scheduling['time_limit']}"
            if select.select([self._woken], [], [], _TICK_SECONDS)[0]:
                os.read(self._woken, 4096)
        return None


def _report_started() -> None:
    """The provider waits for our standard output to close."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def main() -> None:
    spool, name, alive = Spool(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3])
    if os.fork():  # Pulumi ends its plugins' children.
        os._exit(0)
    become_subreaper()
    Supervisor(spool, spool.job(name), alive).run()


if __name__ == "__main__":
    main()
