import time


def eventually(probe, what="the condition", seconds=300, pause=None):
    """Returns the first true value that `probe` gives.

    By default the pause is twice as long as the probe took, from 0.1 to 3 s. A probe that starts a process then leaves
    most of the CPU to what it is waiting for, and a cheap one is still prompt.
    """
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if value := probe():
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(min(3, max(0.1, 2 * (time.monotonic() - began))) if pause is None else pause)
