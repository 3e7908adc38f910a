#!/usr/bin/env bash
# What up.sh runs inside the new namespaces: every daemon of the cluster. The cluster ends when this script does.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
grep -qzxF "$HERE/node.sh" /proc/1/cmdline || die "This is a part of up.sh, and cannot be run on its own."
WORK=$1 GPUS=$2
export PATH="$PATH:$KUBERNETES_DIR/bin:$SEAWEEDFS_DIR/bin" KUBECONFIG="$WORK/kubeconfig" KUBECACHEDIR="$WORK/cache"
export GOGC=400 # The daemons share two cores with the tests, so they collect their garbage less often.
cd "$WORK"

mark() { echo "$SECONDS s: $*"; }
start() { "$HERE/../revive.sh" "$@" >"log/$1.log" 2>&1 & }
retry() {
  local output end=$((SECONDS + 180))
  until output=$("$@" 2>&1); do
    ((SECONDS < end)) || die "Timed out: $*" "$output"
    sleep 0.3
  done
}

# Private views of everything that the daemons write to by a fixed path.
isolate() {
  local controller setting file
  hostname node1
  mount -t sysfs sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for controller in "${CGROUP_CONTROLLERS[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
  done
  printf '127.0.0.1 localhost\n%s node1\n' "$IP" >hosts
  mount --bind hosts /etc/hosts
  echo "nameserver $IP" >resolv.conf
  mount --bind resolv.conf /etc/resolv.conf
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir -p var/lib var/log sysctl
  mount --bind var/lib /var/lib
  mount --bind var/log /var/log
  # kubelet rewrites these machine-wide sysctls unless they already read as it wants.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=sysctl/$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared / # unshare made it private first, so nothing propagates back out.
  ip link set lo up
  ip link add cni0 address 02:00:00:00:00:01 type bridge
  ip addr add "$IP/24" dev cni0
  ip link set cni0 up
}

# One CA, one certificate both for serving and as the admin client, and one for each of Kubernetes' own controllers.
certificates() {
  local name
  mkdir -m 700 pki
  for name in ca node sa; do openssl ecparam -name prime256v1 -genkey -noout -out "pki/$name.key"; done
  openssl req -x509 -key pki/ca.key -subj /CN=test-ca -days 30 -out pki/ca.crt -addext keyUsage=critical,keyCertSign
  openssl req -x509 -key pki/node.key -CA pki/ca.crt -CAkey pki/ca.key -subj /O=system:masters/CN=admin -days 30 \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    -addext "subjectAltName=IP:127.0.0.1,IP:$IP,DNS:node1" -out pki/node.crt 2>log/openssl.log
  kubeconfig_for node >kubeconfig
  for name in kube-scheduler kube-controller-manager; do
    openssl req -x509 -key pki/node.key -CA pki/ca.crt -CAkey pki/ca.key -subj "/CN=system:$name" -days 30 \
      -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth -out "pki/$name.crt" 2>>log/openssl.log
    kubeconfig_for $name >$name.kubeconfig
  done
}

kubeconfig_for() { # certificate
  cat <<CONF
apiVersion: v1
kind: Config
current-context: test
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $WORK/pki/ca.crt,
  disable-compression: true}}]
users: [{name: admin, user: {client-certificate: $WORK/pki/$1.crt, client-key: $WORK/pki/node.key}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
CONF
}

api_server() {
  start etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$IP" --authorization-mode RBAC \
    --service-cluster-ip-range 10.96.0.0/24 --client-ca-file pki/ca.crt \
    --tls-cert-file pki/node.crt --tls-private-key-file pki/node.key \
    --kubelet-client-certificate pki/node.crt --kubelet-client-key pki/node.key --kubelet-preferred-address-types InternalIP \
    --service-account-key-file pki/sa.key --service-account-signing-key-file pki/sa.key \
    --service-account-issuer https://kubernetes.default.svc
}

container_runtime() {
  local archive
  mkdir cni images
  ctr oci spec | "$VENV/bin/python" "$HERE/images.py" images "$IMAGE"
  cat >cni/10-test.conflist <<CONF
{"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "${IP%.*}.0/24", "gateway": "$IP"}}]}
CONF
  # Root may lack CAP_SYS_RESOURCE: hence restrict_oom_score_adj here, and oomScoreAdj and maxOpenFiles for kubelet.
  cat >containerd.toml <<CONF
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test"
  restrict_oom_score_adj = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$WORK/cni"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    base_runtime_spec = "$WORK/images/base-spec.json"
CONF
  start containerd --config containerd.toml
  retry ctr version
  for archive in images/*.tar; do ctr -n k8s.io images import "$archive" >/dev/null; done
}

node() {
  # Images are never collected, since they could not be pulled again.
  cat >kubelet.yaml <<CONF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
clusterDNS: [$IP]
clusterDomain: cluster.local
resolvConf: ""
makeIPTablesUtilChains: false
volumePluginDir: /var/lib/kubelet/volumeplugins
evictionHard: {nodefs.available: 100Mi}
imageGCHighThresholdPercent: 100
nodeStatusUpdateFrequency: 2s
kubeAPIQPS: 500
kubeAPIBurst: 1000
tlsCertFile: $WORK/pki/node.crt
tlsPrivateKeyFile: $WORK/pki/node.key
authentication: {x509: {clientCAFile: $WORK/pki/ca.crt}}
CONF
  # No cache, so that a pod's name resolves as soon as it exists; no forwarder, so that other names fail at once.
  cat >Corefile <<CONF
cluster.local in-addr.arpa {
  bind $IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG test
    ttl 0
  }
}
. {
  bind $IP
  template ANY ANY {
    rcode NXDOMAIN
  }
}
CONF
  start kube-scheduler --kubeconfig kube-scheduler.kubeconfig "${CLIENT[@]}"
  start kubelet --kubeconfig kubeconfig --config kubelet.yaml --node-ip "$IP" \
    --node-labels nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3,topology.example.com/rack=r1
  start coredns -conf Corefile
}

controller_manager() {
  start kube-controller-manager --kubeconfig kube-controller-manager.kubeconfig "${CLIENT[@]}" \
    --use-service-account-credentials --root-ca-file pki/ca.crt --service-account-private-key-file pki/sa.key \
    --cluster-signing-cert-file pki/ca.crt --cluster-signing-key-file pki/ca.key \
    --flex-volume-plugin-dir /var/lib/kubelet/volumeplugins --pvclaimbinder-sync-period 1s
}

s3_server() {
  mkdir s3
  AWS_ACCESS_KEY_ID=$S3_ACCESS_KEY AWS_SECRET_ACCESS_KEY=$S3_SECRET_KEY start weed -logtostderr server -dir s3 \
    -ip "$IP" -ip.bind "$IP" -master.telemetry=false -master.volumeSizeLimitMB 1024 -volume.max 64 \
    -volume.minFreeSpace 100MiB -filer.localSocket /run/filer.sock -s3 -s3.localSocket /run/s3.sock -s3.port.iceberg 0
}

s3() { # method, path within the bucket, curl's options
  curl --fail --silent --show-error --max-time 20 --aws-sigv4 aws:amz:us-east-1:s3 --user "$S3_ACCESS_KEY:$S3_SECRET_KEY" \
    --header "x-amz-content-sha256: UNSIGNED-PAYLOAD" --request "$1" "$S3_ENDPOINT/$S3_BUCKET$2" "${@:3}"
}
has_bucket() { s3 PUT "" || s3 GET ""; }

schedulable() {
  [ "$(kubectl get node node1 -o 'jsonpath={.status.allocatable.nvidia\.com/gpu}{.spec.taints}')" = "$GPUS" ]
}

CLIENT=(--leader-elect=false --secure-port 0 --kube-api-qps 500 --kube-api-burst 1000)
operators() { "$VENV/bin/python" "$HERE/operators.py" "$1" "$WORK" "$KUEUE_DIR" "$TRAINER_DIR" "$JOBSET_DIR" "$VOLCANO_DIR"; }

isolate
certificates
api_server
s3_server
container_runtime
retry kubectl get --raw /readyz
mark API server
node
# The garbage collector looks for new kinds only every 30 s, so it starts after the CRDs are there.
operators define
controller_manager
retry kubectl patch node node1 --subresource status --type merge -p '{"status": {"capacity": {"nvidia.com/gpu": "'"$GPUS"'"}}}'
operators start
mark Kueue, Trainer and JobSet
"$HERE/../volcano/start.sh" "$WORK"
mark "Volcano's stand-in"
retry schedulable
retry kubectl get serviceaccount default
mark node
retry has_bucket
retry s3 PUT /ready --header "Content-Type: application/octet-stream" --data-binary @pki/ca.crt
s3 DELETE /ready
mark S3
touch ready
exec sleep infinity
