"""tests/cluster/test_examples.py has the examples for the other targets."""

import pytest

from tests.local.examples import ON_THIS_MACHINE, preview_example


@pytest.mark.parametrize("name", ON_THIS_MACHINE)
def test_the_example_previews(name, tmp_path):
    assert any(kind.endswith(":Job") for kind in preview_example(name, tmp_path))
