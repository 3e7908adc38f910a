# shellcheck shell=bash disable=SC2034
# Sourced by the scripts beside it: the versions, where they are kept, and what the machine must offer.

KUBERNETES=1.34.3
ETCD=3.4.16
COREDNS=1.8.4
SEAWEEDFS=4.18
KUEUE=v0.17.0
TRAINER=${TRAINSTACK_TEST_TRAINER:-v2.4.0}
if [ "$TRAINER" = v2.2.0 ]; then # The oldest that we support. It is built with Kueue's libraries, and so is its JobSet.
  JOBSET=v0.11.1
  JOBSET_CONTROLLER_RUNTIME=v0.22.4 # From JobSet's go.mod. It does not compile with Kueue's.
  TRAINER_GO=
else
  JOBSET=v0.13.0
  JOBSET_CONTROLLER_RUNTIME=
  TRAINER_GO=go1.27.3 # Trainer needs Go 1.27. The go command fetches it as a module.
fi
VOLCANO=v1.15.2
PROVIDER=4.25.0
PULUMI=v3.277.0
PULUMI_PYTHON_HOST=3.125.0

die() {
  printf '%s\n' "$@" >&2
  exit 1
}

cannot_host() {
  die "This machine cannot host the test cluster:" "  - ${1//$'\n'/$'\n'  - }" \
    "To test on a cluster of your own that has Kueue, Kubeflow Trainer and JobSet, set TEST_KUBECONFIG to its" \
    "kubeconfig and TEST_IMAGE to an image with Python and PyTorch. See docs/testing.md."
}

[ "$(uname -s)" = Linux ] || cannot_host "it needs Linux, and this is $(uname -s)"

HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
VENV=$(realpath -m "$HERE/../../../.venv")
CACHE=$(realpath -m "${TRAINSTACK_TEST_CACHE:-$HOME/.cache/trainstack-testbed}")
KUBERNETES_DIR=$CACHE/kubernetes-$KUBERNETES-etcd-$ETCD-coredns-$COREDNS
SEAWEEDFS_DIR=$CACHE/seaweedfs-$SEAWEEDFS
KUEUE_DIR=$CACHE/kueue-$KUEUE
TRAINER_DIR=$CACHE/trainer-$TRAINER
JOBSET_DIR=$CACHE/jobset-$JOBSET
VOLCANO_DIR=$CACHE/volcano-crds-$VOLCANO
PROVIDER_DIR=$CACHE/pulumi-kubernetes-$PROVIDER
PULUMI_DIR=$CACHE/pulumi-$PULUMI-python-$PULUMI_PYTHON_HOST

IP=10.89.0.1 # The node's address, on the bridge that the pods share.
IMAGE=localhost/trainer:test
S3_ENDPOINT=http://$IP:8333
S3_BUCKET=snapshots
S3_ACCESS_KEY=dummy-access-key
S3_SECRET_KEY=dummy-secret-key
CGROUP_CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)

# Prints each reason why this machine cannot host the cluster.
obstacles() {
  local controller
  [ "$(uname -m)" = x86_64 ] || echo "it needs x86-64, and this is $(uname -m)"
  if [ "$(id -u)" != 0 ]; then
    echo "it needs root"
  elif ! unshare --net --pid --mount --uts --ipc --cgroup --fork --mount-proc true 2>/dev/null; then
    echo "it needs to create namespaces, which root may not do here"
  fi
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    echo "it needs cgroup v1, and this machine has cgroup v2"
  else
    for controller in "${CGROUP_CONTROLLERS[@]}"; do
      if [ -L "/sys/fs/cgroup/$controller" ] || [ ! -e "/sys/fs/cgroup/$controller/tasks" ]; then
        echo "it needs the cgroup v1 controller '$controller' mounted on its own"
      fi
    done
  fi
  command -v apt-get >/dev/null || echo "it needs Debian's packages, and there is no apt-get"
  command -v go >/dev/null || echo "it needs Go 1.26 or later, and there is no go on PATH"
}

require_host() {
  local reasons
  reasons=$(obstacles)
  [ -z "$reasons" ] || cannot_host "$reasons"
  [ -x "$VENV/bin/python" ] || die "There is no $VENV: run 'make setup' first."
}
