"""Who has held a cluster's GPUs, from Slurm's accounting."""

import math
import os
import re
import time
from collections.abc import Iterator

from trainstack.common.errors import count
from trainstack.runs.occupancy import stack_of_folder
from trainstack.runs.usage import Evidence, Span
from trainstack.targets.slurm.occupancy import (
    FIELD_END,
    Listed,
    gpus_in,
    live_jobs,
    output_of,
    read_quotas,
)
from trainstack.targets.slurm.shell import Shell
from trainstack.targets.slurm.site import Site

_COLUMNS = "JobIDRaw,Cluster,User,Account,QOS,Start,End,AllocTRES,WorkDir"
_LAG_SECONDS = 300
"""A job that has started since the controller was asked is in the accounting alone, and is no runaway."""
_ONLY_JOURNALS = "so only your own stacks' journals and the jobs that run now are counted."


def evidence(shell: Shell, since: float, now: float) -> Evidence:
    site, live = Site(shell, ""), list(live_jobs(shell))
    quotas = read_quotas(site, live)
    found = Evidence(queues=quotas.all(), missing=quotas.missing, user=site.user)
    if "slurmdbd" not in site.config.get("AccountingStorageType", ""):
        found.missing.append(f"This cluster has no accounting, {_ONLY_JOURNALS}")
    # This looks for a part of a name, because `gres/gpu:h100` alone is enough to count hours.
    elif "gres/gpu" not in site.config.get("AccountingStorageTRES", ""):
        found.missing.append(f"This cluster's AccountingStorageTRES lacks gres/gpu, {_ONLY_JOURNALS}")
    else:
        found.is_complete, ids, runaways = True, {each.job.id for each in live}, 0
        for number, cluster, user, account, qos, start, end, resources, folder in _accounts(shell, since):
            if not (start.isdigit() and (gpus := gpus_in(resources))):
                continue
            is_here = cluster == site.config.get("ClusterName")
            if is_here and not end.isdigit() and number not in ids and int(start) < now - _LAG_SECONDS:
                runaways += 1
                continue
            times = int(start), int(end) if end.isdigit() else now
            found.spans.append(_span(f"{cluster}/{number}", *times, gpus, user, account, qos, folder))
        if runaways:
            cause = f"The accounting has no end for {count(runaways, 'job')} that the controller no longer knows"
            found.missing.append(f"{cause}. They are left out. `sacctmgr show runawayjobs` lists and mends them.")
        return found
    found.spans = [_of_live(each, now) for each in live if each.job.used and each.start.isdigit()]
    found.present = {("", os.path.basename(each.folder)) for each in live}
    return found


def _accounts(shell: Shell, since: float) -> Iterator[list[str]]:
    """Every allocation in the period. Without `--duplicates`, a job that was requeued would show only its last."""
    # The time is relative, since the login node may be in another time zone.
    period = f"--starttime=now-{math.ceil(time.time() - since) + _LAG_SECONDS}", "--endtime=now"
    flags = "--noheader", "--parsable2", "--allocations", "--allusers", "--allclusters", "--duplicates"
    code, listing, errors = shell.run("sacct", *flags, *period, f"--delimiter={FIELD_END}", f"--format={_COLUMNS}")
    if code:
        raise shell.no_answer(errors.rpartition("\n")[2])
    last = _COLUMNS.count(",")
    lines = re.split(rf"\n(?=\d+{FIELD_END})", listing.removesuffix("\n"))
    return (line.split(FIELD_END, last) for line in lines if line.count(FIELD_END) >= last)


def _of_live(listed: Listed, now: float) -> Span:
    job = listed.job
    return _span(job.id, int(listed.start), now, job.used, job.user, listed.account, listed.qos, listed.folder)


def _span(number: str, start: float, end: float, gpus: int, user: str, account: str, qos: str, folder: str) -> Span:
    """A job of ours is known by its working folder, since most sites keep no comments."""
    output = output_of(folder)
    job, stack = os.path.basename(folder) if output else number, stack_of_folder(output)
    queues = tuple(filter(None, [qos, account]))
    return Span(
        job, start, end, gpus, part=number, team=account, user=user, stack=stack, is_ours=bool(output), queues=queues
    )
