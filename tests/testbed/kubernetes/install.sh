#!/usr/bin/env bash
# Installs and builds what up.sh needs. Each part has a folder in the cache, which counts once it holds `.whole`.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
require_host

export CGO_ENABLED=0 GOFLAGS="-buildvcs=false -trimpath" GOWORK=off

debian_packages() {
  local package missing=()
  for package in containerd runc containernetworking-plugins catatonit iptables iproute2 openssl procps curl; do
    [ "$(dpkg-query --show --showformat '${db:Status-Status}' $package 2>/dev/null)" = installed ] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -o DPkg::Lock::Timeout=300 --no-install-recommends "${missing[@]}"
}

# part FOLDER COMMAND...: unless the folder is whole, empties it and runs the command in it.
part() {
  local folder=$1 began=$SECONDS
  shift
  [ ! -e "$folder/.whole" ] || return 0
  echo "Making $folder"
  rm -rf "$folder"
  mkdir "$folder"
  (
    cd "$folder"
    "$@"
  ) >"$folder.log" 2>&1 &
  wait $! || die "$(tail -n 20 "$folder.log")" "That failed. The whole output is in $folder.log"
  rm "$folder.log"
  touch "$folder/.whole"
  echo "  $((SECONDS - began)) s"
}

conda() { "$VENV/bin/python" -m trainstack.cli.conda "$PWD" "$@"; }

# Compiling is most of a first run's time: no inlining, no debug information and a lazier collector all shorten it.
build() { # name, main package, flags for the linker, flags for compiling all but the standard library
  GOGC=800 GOMEMLIMIT=4GiB go build -gcflags="all=-l -dwarf=false ${4:-}" -gcflags="std=-l -dwarf=false" \
    -ldflags="-s -w ${3:-}" -o "bin/$1" "$2"
}

# Each program has a Go module of its own, since they need different versions of controller-runtime and of Pulumi. A
# module may start with the library versions of an earlier one, so that Go reuses the packages compiled for that. Left
# to themselves, the programs differ in patch releases, and each compiles all of Kubernetes' client again.
new_module() { # name; BASE is the folder of the earlier module, if any
  if [ -z "${BASE:-}" ]; then
    go mod init "testbed/$1"
  else
    cp "$BASE"/go.{mod,sum} .
    sed -i '/^tool /d' go.mod
    go mod edit -module "testbed/$1"
  fi
}

controller() { # name, module, version, main package within the module, version of controller-runtime if it needs its own
  new_module "$1"
  [ -z "${5:-}" ] || go mod edit -replace "sigs.k8s.io/controller-runtime=sigs.k8s.io/controller-runtime@$5"
  go get -tool "$2$4@$3"
  build "$1" "$2$4"
  echo "$2" >module
}

# A controller's CRDs and webhook manifests are read from its module, which `go clean -modcache` may have removed.
link_source() (
  cd "$1"
  if [ ! -e source/go.mod ]; then
    go mod download "$(<module)"
    ln -sfn "$(go list -m -f '{{.Dir}}' "$(<module)")" source
  fi
)

provider() {
  local root=github.com/pulumi/pulumi-kubernetes
  go mod init testbed/provider
  cat >main.go <<GO
// The provider's own main package embeds two generated files that its module lacks. They only answer schema
// queries and Terraform conversion, so empty documents stand in for them.
package main

import "$root/provider/v4/pkg/provider"

func main() { provider.Serve("kubernetes", "$PROVIDER", []byte("{}"), []byte("{}")) }
GO
  # The pseudo-version is the commit of the tag v4.25.0: change it together with PROVIDER.
  go mod edit -require $root/provider/v4@v4.0.0-20260115033456-f47bc2d6f199 -replace $root/sdk/v4=$root/sdk/v4@v4.22.2
  go mod tidy
  build pulumi-resource-kubernetes .
}

volcano_crds() {
  local apis=volcano.sh/apis/pkg/apis generator=sigs.k8s.io/controller-tools/cmd/controller-gen
  mkdir generator
  (
    cd generator
    BASE=$KUEUE_DIR new_module generator
    go get -tool $generator@v0.19.0
    build controller-gen $generator
  )
  # The types are read with Volcano's own library versions, which decide the fields of a pod in the CRDs.
  go mod init testbed/volcano
  go get "$apis/batch/v1alpha1@$VOLCANO" "$apis/scheduling/v1beta1@$VOLCANO"
  generator/bin/controller-gen crd:generateEmbeddedObjectMeta=true,maxDescLen=0 output:crd:dir=crds \
    paths="{$apis/batch/v1alpha1,$apis/scheduling/v1beta1}"
}

current_pulumi() {
  local root=github.com/pulumi/pulumi
  conda --no-deps "pulumi-sdk-python==$PULUMI_PYTHON_HOST"
  go mod init testbed/cli
  go get -tool "$root/pkg/v3/cmd/pulumi@$PULUMI"
  # Few tests run it, so it is not optimised, which compiles about 15% faster.
  build pulumi $root/pkg/v3/cmd/pulumi "-X $root/sdk/v3/go/common/version.Version=$PULUMI" -N
}

mkdir -p "$CACHE"
exec 9>"$CACHE/.lock"
flock --nonblock 9 || { echo "Waiting for another installation into $CACHE"; flock 9; }

debian_packages
part "$KUBERNETES_DIR" conda kubernetes-{server,node,client}"==$KUBERNETES" "etcd==$ETCD" "coredns==$COREDNS"
part "$SEAWEEDFS_DIR" conda "seaweedfs==$SEAWEEDFS"
part "$KUEUE_DIR" controller kueue sigs.k8s.io/kueue "$KUEUE" /cmd/kueue
(
  if [ -n "$TRAINER_GO" ]; then export GOTOOLCHAIN=$TRAINER_GO; else BASE=$KUEUE_DIR; fi
  part "$TRAINER_DIR" controller trainer github.com/kubeflow/trainer/v2 "$TRAINER" /cmd/trainer-controller-manager
  BASE=$TRAINER_DIR
  part "$JOBSET_DIR" controller jobset sigs.k8s.io/jobset "$JOBSET" "" "$JOBSET_CONTROLLER_RUNTIME"
  for folder in "$TRAINER_DIR" "$JOBSET_DIR"; do link_source "$folder"; done
)
part "$VOLCANO_DIR" volcano_crds
part "$PROVIDER_DIR" provider
part "$PULUMI_DIR" current_pulumi
link_source "$KUEUE_DIR"
