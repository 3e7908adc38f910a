"""`render --standalone`: a script that runs a run's command on one machine, without any scheduler."""

import shlex

from trainstack.archives.location import archive
from trainstack.archives.runtime import ARCHIVE, IMPORTS, UNPACK, inline_bundle
from trainstack.planning.manifest import OWN_VARIABLES, manifest
from trainstack.planning.plan import RunPlan


def standalone_script(run: RunPlan) -> str:
    """It has a folder of its own, so that its result is never taken for that of the run itself."""
    sent = manifest(run, variables=OWN_VARIABLES, code={"archive": ARCHIVE})
    sent |= {"nodes": 1, "output": f"{run.output}-standalone"}
    text = inline_bundle(sent, archive(run.run_files.code) if run.run_files.code else b"")
    lines = [
        "#!/bin/sh",
        f"# Run {run.key!a} on this machine alone, with its code and trainstack's launcher packed below.",
        f"# It writes to {sent['output']!a}.",
        *(f': "${{{name}:?Export this secret first.}}"' for name in sorted(run.spec.secrets)),
        'export TRAINSTACK_NODE_RANK=0 TRAINSTACK_MASTER_ADDR=127.0.0.1 TRAINSTACK_MASTER_PORT="${MASTER_PORT:-29500}"',
        f"exec {shlex.quote(run.spec.launcher_python)} - <<'END'",
        IMPORTS + 'parcel = """',
        *(text[start : start + 120] for start in range(0, len(text), 120)),
        '"""',
        UNPACK + "END",
    ]
    return "\n".join(lines) + "\n"
