# shellcheck shell=bash
# Sourced by a test bed's up.sh, after the script that defines `die`.

# start_detached WORK EXPORTS COMMAND...: runs the command in namespaces of its own, writes WORK/enter, which sets
# EXPORTS, and returns once the command has made WORK/ready.
start_detached() {
  local work=$1 exports=$2 holder init born
  shift 2
  [[ $work =~ ^[[:alnum:]_./+-]+$ ]] || die "The path '$work' may only have letters, digits and _ . / + -"
  [ -z "$(ls -A "$work" 2>/dev/null)" ] || die "$work is not empty. Run down.sh on it, and remove it."
  umask 022
  mkdir -p "$work/log"
  chmod 755 "$work"     # Other users read its files too.
  touch "$work/cgroups" # down.sh knows a cluster by this list, which is empty here.
  # shellcheck disable=SC2064
  trap "'$(dirname "${BASH_SOURCE[0]}")/kubernetes/down.sh' $work" EXIT

  # A clean environment keeps the caller's proxies and credentials from the daemons. Background jobs of a script ignore
  # SIGINT, and the cluster's jobs must not inherit that.
  env --ignore-environment --default-signal PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME="$work/home" \
    setsid unshare --net --pid --mount --uts --ipc --fork --kill-child --mount-proc \
    catatonit -- "$@" </dev/null >"$work/log/up.log" 2>&1 &
  holder=$!
  pause() {
    kill -0 $holder 2>/dev/null || die "$(tail -n 20 "$work/log/up.log")" "The cluster did not start. Its logs are in $work/log"
    sleep 0.1
  }
  until init=$(pgrep -P $holder); do pause; done
  born=$(cut -d' ' -f22 "/proc/$init/stat")
  echo "$init $born" >"$work/init.pid"

  cat >"$work/enter" <<SCRIPT
#!/usr/bin/env bash
[ "\$(cut -d' ' -f22 /proc/$init/stat 2>/dev/null)" = $born ] || { echo "The cluster in $work has stopped." >&2; exit 1; }
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
export $exports
exec nsenter --target $init --net --mount --pid --uts --ipc --wdns="\$PWD" -- "\$@"
SCRIPT
  chmod +x "$work/enter"

  until [ -e "$work/ready" ]; do pause; done
  trap - EXIT
  echo "The cluster is up after $SECONDS s: $work/enter COMMAND..."
}
