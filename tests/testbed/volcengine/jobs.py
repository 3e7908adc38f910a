"""The actions on jobs."""

import copy
import operator
import time
from datetime import datetime

from tests.testbed.volcengine import admission
from tests.testbed.volcengine.protocol import Refusal, check, contains, end_dry_run, find, now, page
from tests.testbed.volcengine.queues import TERMINAL

NOT_LISTED = ("RuntimeConfig", "StorageConfig", "RetryConfig", "DiagnoseConfig", "ObservableConfig")


def _time_filters(body):
    for key in ("CreateTime", "UpdateTime"):
        for side, compare in (("After", operator.ge), ("Before", operator.le)):
            if key + side in body:
                try:
                    yield key, compare, datetime.fromisoformat(body[key + side]).timestamp()
                except ValueError:
                    raise Refusal("InvalidParameter", f"{key}{side} is not an RFC 3339 time") from None


class Jobs:
    def __init__(self, scheduler, queues, vepfs):
        self._scheduler, self._queues, self._vepfs = scheduler, queues, vepfs

    def _find(self, identifier):
        return find(self._scheduler.jobs, identifier, "job")

    def _live(self, identifier):
        job = self._find(identifier)
        state = job["Status"]["State"]
        check(state not in TERMINAL, f"The job {identifier} is already {state}", "InvalidState")
        return job

    def create(self, body):
        queue = admission.admit(body, self._queues, self._vepfs)
        end_dry_run(body)
        body.pop("DryRun", None)
        defaults = {each.get("WorkloadType"): each.get("DefaultPriority") for each in queue.get("WorkloadInfos", [])}
        body["ResourceConfig"].setdefault("Priority", defaults.get("Job") or 4)
        unset = {"Name": "", "Description": "", "ProjectName": "default", "InitialId": "", "CreatedBy": "tester"}
        return {"Id": self._scheduler.submit(unset | body)["Id"]}

    def get(self, body):
        job = copy.deepcopy(self._find(body["Id"]))
        job.get("StorageConfig", {}).pop("Credential", None)
        for variable in job["RuntimeConfig"].get("Envs", []):
            if variable.get("IsPrivate"):
                variable["Value"] = "******"
        return job

    def list(self, body, lag_seconds):
        bounds = tuple(_time_filters(body))

        def matches(job):
            queue = self._queues.documents.get(job["ResourceConfig"]["ResourceQueueId"], {})
            facts = job | job["ResourceConfig"] | job["Status"] | {"ResourceGroupId": queue.get("ResourceGroupId")}
            exact = ("State", "DiagnoseState", "Priority", "ProjectName")
            exact += ("ResourceQueueId", "ResourceGroupId", "ResourceReservationPlanId")
            return (
                time.monotonic() - self._scheduler.runs[job["Id"]].created >= lag_seconds
                and contains(job["Name"], body.get("NameContains", ""))
                and all(facts.get(key) == body[key] for key in exact if key in body)
                and all(compare(datetime.fromisoformat(job[key]).timestamp(), at) for key, compare, at in bounds)
            )

        found = filter(matches, self._scheduler.jobs.values())
        return page([{key: value for key, value in job.items() if key not in NOT_LISTED} for job in found], body)

    def list_instances(self, body):
        run = self._scheduler.runs[self._find(body["JobId"])["Id"]]
        found = [replica.document for replica in run.replicas]
        if body.get("InstanceIds"):
            found = [each for each in found if each["Id"] in body["InstanceIds"]]
        if body.get("State"):
            found = [each for each in found if each["Status"]["State"] == body["State"]]
        return page(found, body)

    def stop(self, body):
        job = self._live(body["Id"])
        end_dry_run(body)
        job["StopReason"] = body.get("Reason", "")
        self._scheduler.stop(job, "Stopped", "Stopped by the user")
        return {"Id": job["Id"]}

    def delete(self, body):
        state = self._find(body["Id"])["Status"]["State"]
        check(state in TERMINAL, f"The job {body['Id']} is still {state}", "CustomTaskNotInTerminalState")
        self._scheduler.drop(body["Id"])
        return {"Id": body["Id"]}

    def update(self, body):
        job = self._live(body["Id"])
        admission.check_changeable(body)
        end_dry_run(body)
        job["ResourceConfig"].update(body.get("ResourceConfig", {}))
        job.update({key: value for key, value in body.items() if key not in ("DryRun", "ResourceConfig")})
        job["UpdateTime"] = now()
        return {"Id": job["Id"]}

    def modify_priority(self, body):
        priority = body.pop("Priority")
        return self.update(body | {"ResourceConfig": {"Priority": priority}})
