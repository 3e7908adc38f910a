"""Checks the DAGs folder, the API server and Airflow's own processes."""

from collections.abc import Iterator

from trainstack.common.checks import Caution, Check
from trainstack.common.errors import TrainstackError
from trainstack.planning.stack import StackPlan
from trainstack.targets.airflow import site
from trainstack.targets.airflow.api import Api
from trainstack.targets.airflow.folder import GIT_SYNC, Folder
from trainstack.targets.airflow.target import AirflowTarget

_TESTED = (3, 3)
_PROCESSES = {
    "metadatabase": "Start the database",
    "scheduler": "Start `airflow scheduler`",
    "dag_processor": "Start `airflow dag-processor`",
}


def checks(target: AirflowTarget, stack: StackPlan) -> Iterator[Check]:
    api = Api(target.url)
    yield Check("DAGs folder", lambda: _folder(target))
    yield Check("scheduler", lambda: _login(api, target))
    yield Check("version", lambda: _version(api), needs=("scheduler",))
    yield Check("health", lambda: _health(api), needs=("scheduler",))


def _folder(target: AirflowTarget) -> str:
    folder = Folder(target.dags_folder)
    folder.require()
    if folder.is_synced_from_git():
        raise Caution(GIT_SYNC)
    return target.dags_folder


def _login(api: Api, target: AirflowTarget) -> str:
    api.call("GET", "dags", limit=1)
    return f"{target.url} accepts your credentials"


def _version(api: Api) -> str:
    if error := site.too_old(api.url):
        raise error
    version = site.version(api.url)
    if site.is_older(api.url, _TESTED):
        tested = ".".join(map(str, _TESTED))
        raise Caution(f"Airflow {version} is older than {tested}, the oldest tested. Try a short run first.")
    return f"Airflow {version}"


def _health(api: Api) -> str:
    health = api.call("GET", "monitor/health")
    down = [name for name in _PROCESSES if (health.get(name) or {}).get("status") != "healthy"]
    if down:
        raise TrainstackError("\n".join(f"Airflow's {name} is not healthy. {_PROCESSES[name]}." for name in down))
    return "the database, the scheduler and the DAG processor are at work"
