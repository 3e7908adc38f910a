#!/usr/bin/env bash
# usage: up.sh WORK
# Starts Airflow, detached, in namespaces of its own. WORK is an empty or absent folder for its files.
# Afterwards `WORK/enter COMMAND...` runs a command beside it, and `down.sh WORK` stops it.
set -euo pipefail
own=$(cd "$(dirname "$0")" && pwd -P)
# shellcheck source-path=SCRIPTDIR source=../slurm/common.sh
source "$own/../slurm/common.sh"
# shellcheck source-path=SCRIPTDIR source=../namespaces.sh
source "$own/../namespaces.sh"
(($# == 1)) || die "usage: $0 WORK"
require_host
WORK=$(realpath -m "$1")
airflow=$("$own/install.sh")

start_detached "$WORK" "TEST_AIRFLOW_DAGS=$WORK/dags" "$own/cluster.sh" "$WORK" "$airflow"
