"""What the contract suite needs of a target. A new target joins it with a subclass and a line in beds.py."""

from abc import ABC, abstractmethod
from pathlib import Path


class Bed(ABC):
    """A scheduler with four GPUs, and a folder that the test and the nodes both see.

    One that is reached over HTTP also has `server`, the address of its API.
    """

    shortest_time_limit = "3s"
    remembers_forgotten_jobs = True
    """False where `refresh` drops a job that is gone, so that `up` sends it again and its launcher has to decide."""

    def __init__(self, folder):
        self.folder = folder
        self.shared = folder / "shared"
        self.shared.mkdir()
        self.shared_on_nodes = str(self.shared)
        self.environment = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def here(self, path_on_nodes):
        """The same file, as the test sees it."""
        return self.shared / Path(path_on_nodes).relative_to(self.shared_on_nodes)

    def is_lost_with_the_reply(self, resource):
        """Whether a run's resource is missing from the state when `up` dies while submitting it."""
        return resource["custom"] and "TrainingRun$" in resource["urn"]

    def has_job(self):
        return bool(self.objects())

    def submissions(self):
        """A set that gains a member whenever a job is submitted, even again under the same name."""
        return set(self.objects())

    def is_code_archive(self, name):
        """Whether this one of `objects()` holds a run's code."""
        return False

    @abstractmethod
    def config(self):
        """The `target`, and whatever else every stack needs. Output folders are to lie inside `shared`."""

    @abstractmethod
    def hidden_gpus(self, number):
        """Keys of a run that get it that many GPUs past `gpus`."""

    @abstractmethod
    def objects(self):
        """The names of the jobs and queues that are on the scheduler."""

    @abstractmethod
    def forget(self):
        """Makes the scheduler forget the jobs that have ended."""

    @abstractmethod
    def vanish(self):
        """Ends every job without warning, and without a trace on the scheduler."""

    @abstractmethod
    def preempt(self):
        """Takes a node away from the running job, with the usual warning."""

    @abstractmethod
    def unreachable(self):
        """A context in which the scheduler does not answer."""

    @abstractmethod
    def close(self):
        """Ends what the test left running."""
