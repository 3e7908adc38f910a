"""The examples for other targets than this machine. They need no scheduler, but some need the Kubernetes plugin."""

from importlib import metadata

import pytest

from tests.harness.kubernetes_bed import needed
from tests.local.examples import ELSEWHERE, ON_KUBERNETES, preview_example


@pytest.mark.parametrize("name", ELSEWHERE)
def test_the_example_previews(name, tmp_path):
    assert any(kind.endswith(":Job") for kind in preview_example(name, tmp_path))


@pytest.mark.parametrize("name", ON_KUBERNETES)
def test_the_kubernetes_example_previews(name, tmp_path):
    plugin = tmp_path / "pulumi-home" / "plugins" / f"resource-kubernetes-v{metadata.version('pulumi-kubernetes')}"
    plugin.mkdir(parents=True)
    (plugin / "pulumi-resource-kubernetes").symlink_to(needed("TEST_KUBERNETES_PROVIDER"))
    assert any(kind.startswith("kubernetes:") for kind in preview_example(name, tmp_path))
