"""A stand-in for the replies of Airflow's API, in this process. It counts the requests, and its clock is the test's."""

from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote, urlsplit

from trainstack.common.errors import Unreachable


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


class CannedAirflow:
    def __init__(self):
        self.now, self.is_up, self.requests = 0.0, True, []
        self.version, self.config, self.providers = "3.3.2", None, []
        self.runs, self.leaders, self.entry = [], {}, {"go": True, "metrics": {"step": 1}}

    def trigger(self, dag_id, run_id, conf):
        run = {"dag_id": dag_id, "dag_run_id": run_id, "conf": conf, "note": None, "state": "running"}
        self.runs.append(run | {"run_after": moment(self.now), "end_date": None})
        self.leaders[dag_id] = run | {"task_id": "node_0", "try_number": 1, "pool": "gpus", "pool_slots": 1}

    def send(self, method, address, body, token):
        """In the place of `Api._send`."""
        route, query = (
            unquote(urlsplit(address).path).removeprefix("/api/v2/"),
            dict(parse_qsl(urlsplit(address).query)),
        )
        self.requests.append((self.now, route))
        if not self.is_up:
            raise Unreachable("Airflow does not answer.")
        if route.startswith("config/"):
            return self._option(*route.split("/")[2::2])
        if method == "POST" and route.endswith("/dagRuns"):
            self.trigger(route.split("/")[1], body["dag_run_id"], body["conf"])
            return 200, {}
        return 200, self._read(route, query, body)

    def _option(self, section, name):
        if self.config is None:
            return 403, {}
        value = self.config.get(f"{section}.{name}")
        return (200, {"sections": [{"options": [{"key": name, "value": value}]}]}) if value else (404, {})

    def _read(self, route, query, body):
        def page(key, items):
            return {key: [dict(each) for each in items], "total_entries": len(items)}

        if route == "dags/~/dagRuns/list":
            return page("dag_runs", [run for run in self.runs if run["dag_id"] in body["dag_ids"]])
        if route.endswith(("/taskInstances/list", "/taskInstances")):
            dag_ids = body["dag_ids"] if body else [route.split("/")[1]]
            return page("task_instances", [self.leaders[dag_id] for dag_id in dag_ids])
        if route == "dags":
            return page("dags", [run for run in self.runs if query["dag_id_pattern"] in run["dag_id"]])
        if "/xcomEntries/" in route:
            return {"value": self.entry}
        return {
            "version": {"version": self.version},
            "providers": page("providers", [{"package_name": name} for name in self.providers]),
            "pools/gpus": {"slots": 8, "occupied_slots": 8},
        }[route]
