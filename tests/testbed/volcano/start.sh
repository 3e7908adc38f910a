#!/usr/bin/env bash
# usage: start.sh WORK
# Starts Volcano's stand-in in the cluster that up.sh made in WORK, in place of the one that is running there.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
(($# == 1)) || { echo "usage: $0 WORK" >&2; exit 2; }
WORK=$(realpath "$1")

# In the cluster's PID namespace, the stand-in ends with the cluster.
if ! grep -qzxF "$WORK" /proc/1/cmdline; then
  "$WORK/enter" true
  read -r init _ <"$WORK/init.pid"
  exec nsenter --target "$init" --net --pid --mount -- "$here/start.sh" "$WORK"
fi

is_stand_in() { grep -qszxF tests.testbed.volcano "/proc/$1/cmdline"; }
if [ -e "$WORK/volcano.pid" ] && read -r old <"$WORK/volcano.pid" && is_stand_in "$old"; then
  kill "$old"
  while [ -e "/proc/$old" ]; do sleep 0.1; done
fi

cd "$here/../../.."
env --ignore-environment setsid .venv/bin/python -m tests.testbed.volcano "$WORK" </dev/null >>"$WORK/log/volcano.log" 2>&1 &
pid=$!
echo $pid >"$WORK/volcano.pid"

# This job has no scheduler's name, and gets one only once the webhooks answer and the default queue is open.
probe() {
  "$WORK/bin/kubectl" --kubeconfig "$WORK/kubeconfig" --cache-dir "$WORK/cache" create --dry-run=server -f - \
    -o 'jsonpath={.spec.schedulerName}' 2>&1 <<JOB
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: probe}
spec: {tasks: [{replicas: 1, template: {spec: {containers: [{name: probe, image: probe}]}}}]}
JOB
}
until output=$(probe) && [ "$output" = volcano ]; do
  if ((SECONDS > 120)) || ! kill -0 $pid 2>/dev/null; then
    printf '%s\n' "$output" "Volcano's stand-in did not start: see $WORK/log/volcano.log" >&2
    exit 1
  fi
  sleep 0.3
done
