"""What IAM lets the stand-in's one pair of keys do."""

from dataclasses import dataclass, field

from tests.testbed.volcengine.protocol import check

NAMING_A_PROJECT = ("CreateJob", "ListJobs", "CreateResourceQueue", "ListResourceQueues")


@dataclass
class Policy:
    allowed: set | None = None
    """The actions that are allowed, or None for all."""
    denied: set = field(default_factory=set)
    """Actions that are denied all the same. `DryRun` stands for the dry run of any action."""
    project: str | None = None
    """The one project to which the keys are limited. That a list must then name it is inferred."""

    def enforce(self, service, action, body):
        """The code and the wording are those that users of the real service report."""
        is_allowed = action not in self.denied and (self.allowed is None or action in self.allowed)
        if body.get("DryRun") and "DryRun" in self.denied:
            is_allowed = False
        if self.project and action in NAMING_A_PROJECT and body.get("ProjectName") != self.project:
            is_allowed = False
        check(is_allowed, f"User is not authorized to perform: {service}:{action} on resource: ", "AccessDenied")
