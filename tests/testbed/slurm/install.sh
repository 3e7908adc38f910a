#!/usr/bin/env bash
# Installs the Debian packages that up.sh needs, and starts none of their services.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
require_host

declare -A SERVICES=([slurmctld]=slurmctld [slurmd]=slurmd [slurmdbd]=slurmdbd [munge]=munge [openssh-server]=ssh)
POLICY=/usr/sbin/policy-rc.d

exec 9<"$HERE/install.sh"
flock 9

missing=()
for package in "${!SERVICES[@]}" slurm-client mariadb-{server,client}-core openssh-client shellcheck catatonit iproute2 procps; do
  [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
((${#missing[@]})) || exit 0
echo "Installing ${missing[*]}"

# A package starts its service unless policy-rc.d exits with 101. Ours is mounted over the machine's, for apt-get alone.
temporary=("$(mktemp)")
trap 'rm -f "${temporary[@]}"' EXIT
printf '#!/bin/sh\nexit 101\n' >"${temporary[0]}"
chmod +x "${temporary[0]}"
if [ ! -e $POLICY ]; then
  temporary+=("$POLICY")
  install "${temporary[0]}" $POLICY
fi
apt-get update -qq
# shellcheck disable=SC2016
DEBIAN_FRONTEND=noninteractive unshare --mount sh -c 'mount --bind "$1" "$2" && shift 2 && exec "$@"' - "${temporary[0]}" $POLICY \
  apt-get install -qq -o DPkg::Lock::Timeout=300 --no-install-recommends "${missing[@]}"

# Nor may the new services start at the next boot.
for package in "${missing[@]}"; do
  service=${SERVICES[$package]:-}
  [ -n "$service" ] || continue
  if [ -d /run/systemd/system ]; then
    systemctl --quiet disable "$service"
  else
    update-rc.d "$service" disable
    DPKG_MAINTSCRIPT_PACKAGE=$package deb-systemd-helper disable "$service.service" 2>/dev/null || true
  fi
done
