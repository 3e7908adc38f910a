#!/usr/bin/env bash
# usage: down.sh WORK
# Ends the cluster's daemons and jobs, and whatever still runs under `enter`. WORK is kept.
set -euo pipefail
(($# == 1)) || { echo "usage: $0 WORK" >&2; exit 1; }
exec "$(dirname "$0")/../kubernetes/down.sh" "$1"
