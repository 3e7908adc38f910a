"""Reads a pod's log over as many requests as it takes, with no line left out or repeated."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta

from trainstack.targets.kubernetes.api import Api
from trainstack.targets.kubernetes.names import CONTAINER
from trainstack_trainer.node.log import PREFIX

ROTATED = "Kubernetes serves only the newest part of a pod's log."
_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.\d+)?(Z|[-+]\d\d:\d\d) ")
_OVERLAP = timedelta(seconds=1)
"""The lines of stdout and of stderr are stamped apart from each other, and so may be a little out of order."""


class PodLog:
    """A request can only start at a whole second. So the last lines are kept, and skipped when they come again."""

    def __init__(self, api: Api, path: str, whole_log: str) -> None:
        """`whole_log` is the file on the run's volume that has every line."""
        self._api, self._path, self._whole_log = api, path, whole_log
        self._recent: dict[datetime, Counter[bytes]] = {}
        self.is_finished = False

    @property
    def has_lines(self) -> bool:
        return bool(self._recent)

    def read_on(self, follow: bool, is_last: bool) -> Iterator[bytes]:
        """The lines that have not been given yet. `is_last` says that nothing will be added to the log."""
        since = min(self._recent).isoformat() if self._recent else None
        repeats, is_first = sum(self._recent.values(), Counter()), True
        query = {"container": CONTAINER, "timestamps": "true", "follow": str(follow).lower(), "sinceTime": since}
        for stamped in self._api.lines(self._path, **query):
            found = _STAMPED.match(stamped)
            # The kubelet's own complaints have no stamp. Half a line comes again, whole, with the next request.
            if not found or not (stamped.endswith(b"\n") or is_last):
                continue
            line = stamped[found.end() :]
            if is_first and not (stamped in repeats if since else is_first_line(line)):
                yield f"{PREFIX}Lines may be missing here. {ROTATED} All are in {self._whole_log}.\n".encode()
            is_first = False
            if repeats[stamped] > 0:
                repeats[stamped] -= 1
            else:
                self._remember(datetime.fromisoformat((found[1] + found[2]).decode()), stamped)
                yield line
        self.is_finished = is_last

    def _remember(self, second: datetime, stamped: bytes) -> None:
        if second not in self._recent:
            oldest = max([second, *self._recent]) - _OVERLAP
            self._recent = {each: lines for each, lines in self._recent.items() if each >= oldest}
            if second < oldest:
                return
        self._recent.setdefault(second, Counter())[stamped] += 1


def is_first_line(line: bytes) -> bool:
    """Whether this is how the launcher starts its log."""
    return line.startswith((f"{PREFIX}run ".encode(), f"{PREFIX}error: ".encode()))
