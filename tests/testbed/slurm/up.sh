#!/usr/bin/env bash
# usage: up.sh WORK
# Starts a Slurm cluster and a small second one, detached, in namespaces of its own. WORK is an empty or absent folder for its files.
# Afterwards `WORK/enter COMMAND...` runs a command in the cluster, and `down.sh WORK` stops it.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source-path=SCRIPTDIR source=../namespaces.sh
source "$HERE/../namespaces.sh"
(($# == 1)) || die "usage: $0 WORK"
require_host
WORK=$(realpath -m "$1")

[[ $WORK/ != /run/* ]] || die "The cluster hides /run, and with it $WORK."
"$HERE/install.sh"

exports="SLURM_CONF=$WORK/slurm.conf TEST_SSH_CONFIG=$WORK/ssh/config TEST_SSHD_LOG=$WORK/log/sshd.log"
start_detached "$WORK" "$exports" "$HERE/cluster.sh" "$WORK"
