import pytest
from hypothesis import settings

from tests.harness.beds import BEDS
from tests.harness.project import Project, isolated_environment

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--targets", default="local", help=f"where the contract suite runs, of: {','.join(BEDS)}")


def pytest_generate_tests(metafunc):
    if "bed" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("targets")
        kinds = metafunc.config.getoption("targets").split(",")
        metafunc.parametrize("bed", [kind for kind in kinds if not marker or kind in marker.args], indirect=True)


def pytest_collection_modifyitems(items):
    """A test for none of the chosen targets is left out, rather than reported as skipped."""
    items[:] = [item for item in items if "bed" not in item.fixturenames or item.callspec.params["bed"] in BEDS]


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINSTACK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRAINSTACK_LOCKS", str(tmp_path / "locks"))


@pytest.fixture
def bed(request, tmp_path):
    with BEDS[request.param](tmp_path) as target:
        yield target


@pytest.fixture
def project(bed, tmp_path):
    """A new project with the stack `test`, whose runs go to the bed."""
    made = Project(tmp_path / "my project", isolated_environment(tmp_path) | bed.environment, bed)
    made.create()
    yield made
    made.close()
