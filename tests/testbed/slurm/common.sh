# shellcheck shell=bash disable=SC2034
# Sourced by the scripts beside it: what the machine must offer.

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)

die() {
  printf '%s\n' "$@" >&2
  exit 1
}

# Prints each reason why this machine cannot host the cluster.
obstacles() {
  if [ "$(uname -s)" != Linux ]; then
    echo "it needs Linux, and this is $(uname -s)"
  elif [ "$(id -u)" != 0 ]; then
    echo "it needs root"
  elif ! unshare --net --pid --mount --uts --ipc --fork --mount-proc true 2>/dev/null; then
    echo "it needs to create namespaces, which root may not do here"
  fi
  command -v apt-get >/dev/null || echo "it needs Debian's packages, and there is no apt-get"
}

require_host() {
  local reasons
  reasons=$(obstacles)
  [ -z "$reasons" ] || die "This machine cannot host this test cluster:" "  - ${reasons//$'\n'/$'\n'  - }" "See docs/testing.md."
}
