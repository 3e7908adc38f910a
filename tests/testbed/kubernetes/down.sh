#!/usr/bin/env bash
# usage: down.sh WORK
# Ends the PID namespace's first process; the kernel then ends the daemons and pods, and drops every mount and link.
# Only the cgroups outlive that, so they are removed here. WORK is kept, and a plain `rm -rf` of it is safe afterwards.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
(($# == 1)) || die "usage: $0 WORK"
WORK=$1
[ -e "$WORK/cgroups" ] || exit 0

if [ -e "$WORK/init.pid" ]; then
  read -r pid born <"$WORK/init.pid"
  # The start time tells our process from a later one with the same id.
  alive() { [ "$(cut -d' ' -f22 "/proc/$pid/stat" 2>/dev/null)" = "$born" ]; }
  if alive; then kill -KILL "$pid"; fi
  for _ in {1..300}; do
    alive || break
    sleep 0.1
  done
  if alive; then die "Process $pid is still there."; fi
fi

while read -r cgroup; do
  for _ in {1..50}; do
    [ -d "$cgroup" ] || break
    find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
  done
  [ ! -d "$cgroup" ] || die "Could not remove $cgroup"
done <"$WORK/cgroups"
rm -f "$WORK"/{init.pid,cgroups,ready,enter}
