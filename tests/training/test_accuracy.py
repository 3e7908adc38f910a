"""On the real Fashion-MNIST."""

import gzip
import hashlib

import pytest

from trainstack_trainer.data.fashion_mnist import DEBIAN_FOLDER, SHA256

pytestmark = pytest.mark.skipif(not DEBIAN_FOLDER.exists(), reason="needs Debian's dataset-fashion-mnist")


def test_the_checksums_are_those_of_the_real_files():
    found = {name: hashlib.sha256(gzip.decompress((DEBIAN_FOLDER / name).read_bytes())).hexdigest() for name in SHA256}
    assert found == SHA256


def test_three_epochs_on_two_ranks_reach_86_percent(folder):
    folder.complete({"workload": "fashion-mnist", "download_url": "file:///nowhere"}, ranks=2)
    accuracy = {line["step"]: line["accuracy"] for line in folder.metrics() if "accuracy" in line}
    assert list(accuracy) == [300, 600, 900]
    assert accuracy[900] >= 0.86
