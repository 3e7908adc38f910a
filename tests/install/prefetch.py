"""Fills uv's cache for the tests of extras that run in the test cluster, from where no package index can be reached.

usage: python -m tests.install.prefetch EXTRA:RESOLUTION...
"""

import sys
import tempfile
from pathlib import Path

from tests.install.user import REPOSITORY, install_unlocked, uv

with tempfile.TemporaryDirectory() as folder:
    uv("build", "--out-dir", folder, REPOSITORY)
    for number, (extra, resolution) in enumerate(each.split(":") for each in sys.argv[1:]):
        install_unlocked(Path(folder, str(number)), next(Path(folder).glob("*.whl")), [extra], resolution)
