import pytest

from tests.install.s3 import S3Server
from tests.install.user import REPOSITORY, uv


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source archive, as an index's would be."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server
