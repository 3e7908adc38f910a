#!/usr/bin/env bash
# usage: run.sh COMMAND...
# Runs a command against a new cluster that is removed afterwards, or against the one that TEST_KUBECONFIG names.
set -euo pipefail
here=$(dirname "$0")
(($#)) || { echo "usage: $0 COMMAND..." >&2; exit 2; }

if [ -n "${TEST_KUBECONFIG:-}" ]; then
  [ -r "$TEST_KUBECONFIG" ] || { echo "TEST_KUBECONFIG: $TEST_KUBECONFIG cannot be read." >&2; exit 1; }
  export TEST_IMAGE=${TEST_IMAGE:-pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime}
  [[ $TEST_KUBECONFIG == /* ]] || TEST_KUBECONFIG=$PWD/$TEST_KUBECONFIG
  KUBECONFIG=$TEST_KUBECONFIG exec "$@"
fi

"$here/install.sh"
work=$(mktemp -d -t trainstack-cluster.XXXXXX)

finish() {
  local status=$?
  trap '' INT TERM HUP
  "$here/down.sh" "$work" || exit $((status ? status : 1))
  if ((status)) && [ -d "$work/log" ]; then
    find "$work" -mindepth 1 -maxdepth 1 ! -name log -exec rm -rf {} +
    echo "The cluster's logs are in $work/log" >&2
  else
    rm -rf "$work"
  fi
  exit "$status"
}
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
"$here/up.sh" "$work"

# In the background, because bash runs no trap while it waits for a foreground command. The cluster stays until the
# command has ended. Ctrl-C reaches the command from the terminal.
env --default-signal=INT,QUIT "$work/enter" "$@" <&0 &
command=$!
trap : INT
trap 'kill -TERM $command 2>/dev/null || true' TERM HUP
while kill -0 $command 2>/dev/null; do wait $command || true; done
wait $command
