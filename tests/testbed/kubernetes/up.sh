#!/usr/bin/env bash
# usage: up.sh WORK
# Starts a one-node cluster, detached, in namespaces of its own. WORK is an empty or absent folder for its files.
# Afterwards `WORK/enter COMMAND...` runs a command where the cluster can be reached, and `down.sh WORK` stops it.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
(($# == 1)) || die "usage: $0 WORK"
require_host
WORK=$(realpath -m "$1")
GPUS=${TRAINSTACK_TEST_GPUS:-16}

[[ $GPUS =~ ^[1-9][0-9]{0,2}$ ]] || die "TRAINSTACK_TEST_GPUS must be a number from 1 to 999, not '$GPUS'."
[[ $WORK =~ ^[[:alnum:]_./+-]+$ ]] || die "The path '$WORK' may only have letters, digits and _ . / + -"
[ -z "$(ls -A "$WORK" 2>/dev/null)" ] || die "$WORK is not empty. Run down.sh on it, and remove it."
for path in "$WORK" "$VENV" "$CACHE"; do
  case $path/ in /run/* | /var/lib/* | /var/log/*) die "The cluster hides /run, /var/lib and /var/log, and with them $path." ;; esac
done
"$HERE/install.sh"

mkdir -p "$WORK"/{log,bin}
ln -s "$KUBERNETES_DIR/bin/kubectl" "$WORK/bin/"
trap '"$HERE/down.sh" "$WORK"' EXIT

# A child of the caller's own cgroup becomes the cluster's root, so the caller's limits still cover the pods.
for controller in "${CGROUP_CONTROLLERS[@]}" unified; do
  case $controller in systemd) key=name=systemd ;; unified) key= ;; *) key=$controller ;; esac
  [ -e "/sys/fs/cgroup/$controller/cgroup.procs" ] || continue
  parent=/sys/fs/cgroup/$controller$(awk -F: -v key="$key" '$2 == key {print $3}' /proc/self/cgroup)
  cgroup=${parent%/}/trainstack-testbed-$$
  mkdir "$cgroup"
  echo "$cgroup" >>"$WORK/cgroups"
  if [ "$controller" = cpuset ]; then
    for setting in cpus mems; do cat "$parent/cpuset.$setting" >"$cgroup/cpuset.$setting"; done
  fi
done

# A clean environment keeps the caller's proxies and credentials from the daemons. Background jobs of a script ignore
# SIGINT, and the pods must not inherit that.
(
  while read -r cgroup; do echo $BASHPID >"$cgroup/cgroup.procs"; done <"$WORK/cgroups"
  exec env --ignore-environment --default-signal PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME="$WORK" TRAINSTACK_TEST_CACHE="$CACHE" \
    TRAINSTACK_TEST_TRAINER="$TRAINER" \
    setsid unshare --net --pid --mount --uts --ipc --cgroup --fork --kill-child --mount-proc \
    catatonit -- "$HERE/node.sh" "$WORK" "$GPUS"
) </dev/null >"$WORK/log/up.log" 2>&1 &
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
export PATH="$WORK/bin:\$PATH" KUBECONFIG=$WORK/kubeconfig KUBECACHEDIR=$WORK/cache
export TEST_KUBECONFIG=$WORK/kubeconfig TEST_IMAGE=$IMAGE
export TEST_KUBERNETES_PROVIDER=${PROVIDER_DIR@Q}/bin/pulumi-resource-kubernetes
export TEST_CURRENT_PULUMI_BIN=${PULUMI_DIR@Q}/bin
export TEST_S3_ENDPOINT=$S3_ENDPOINT TEST_S3_BUCKET=$S3_BUCKET
export TEST_S3_ACCESS_KEY=$S3_ACCESS_KEY TEST_S3_SECRET_KEY=$S3_SECRET_KEY
exec nsenter --target $init --net -- "\$@"
SCRIPT
chmod +x "$WORK/enter"

until [ -e "$WORK/ready" ]; do pause; done
trap - EXIT
echo "The cluster is up after $SECONDS s: $WORK/enter COMMAND..."
