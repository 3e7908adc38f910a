import pytest


@pytest.fixture
def gpu_run(project):
    def run(name, gpus=1, **keys):
        return project.probe(name, queue="q", gpus=gpus, processes_per_node=1, **keys)

    return run
