#!/usr/bin/env bash
# usage: up.sh WORK
# Starts a three-node Slurm cluster, detached, in namespaces of its own. WORK is an empty or absent folder for its files.
# Afterwards `WORK/enter COMMAND...` runs a command in the cluster, and `down.sh WORK` stops it.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
(($# == 1)) || die "usage: $0 WORK"
require_host
WORK=$(realpath -m "$1")

[[ $WORK =~ ^[[:alnum:]_./+-]+$ ]] || die "The path '$WORK' may only have letters, digits and _ . / + -"
[[ $WORK/ != /run/* ]] || die "The cluster hides /run, and with it $WORK."
[ -z "$(ls -A "$WORK" 2>/dev/null)" ] || die "$WORK is not empty. Run down.sh on it, and remove it."
"$HERE/install.sh"

umask 022
mkdir -p "$WORK/log"
chmod 755 "$WORK"     # Other users read slurm.conf too.
touch "$WORK/cgroups" # down.sh knows a cluster by this list, which is empty for Slurm.
trap '"$HERE/down.sh" "$WORK"' EXIT

# A clean environment keeps the caller's proxies and credentials from the daemons. Background jobs of a script ignore
# SIGINT, and Slurm's jobs must not inherit that.
env --ignore-environment --default-signal PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME="$WORK/home" \
  setsid unshare --net --pid --mount --uts --ipc --fork --kill-child --mount-proc \
  catatonit -- "$HERE/cluster.sh" "$WORK" </dev/null >"$WORK/log/up.log" 2>&1 &
holder=$!
pause() {
  kill -0 $holder 2>/dev/null || die "$(tail -n 20 "$WORK/log/up.log")" "The cluster did not start. Its logs are in $WORK/log"
  sleep 0.1
}
until init=$(pgrep -P $holder); do pause; done
born=$(cut -d' ' -f22 "/proc/$init/stat")
echo "$init $born" >"$WORK/init.pid"

cat >"$WORK/enter" <<SCRIPT
#!/usr/bin/env bash
[ "\$(cut -d' ' -f22 /proc/$init/stat 2>/dev/null)" = $born ] || { echo "The cluster in $WORK has stopped." >&2; exit 1; }
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
export SLURM_CONF=$WORK/slurm.conf TEST_SSH_CONFIG=$WORK/ssh/config TEST_SSHD_LOG=$WORK/log/sshd.log
exec nsenter --target $init --net --mount --pid --uts --ipc --wdns="\$PWD" -- "\$@"
SCRIPT
chmod +x "$WORK/enter"

until [ -e "$WORK/ready" ]; do pause; done
trap - EXIT
echo "The cluster is up after $SECONDS s: $WORK/enter COMMAND..."
