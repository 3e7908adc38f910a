#!/usr/bin/env bash
# What up.sh runs inside the new namespaces: every daemon of the cluster. The cluster ends when this script does.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"
grep -qzxF "$HERE/cluster.sh" /proc/1/cmdline || die "This is a part of up.sh, and cannot be run on its own."
WORK=$1 NET=10.88.0
export SLURM_CONF=$WORK/slurm.conf
cd "$WORK"

mark() { echo "$SECONDS s: $*"; }
retry() {
  local output end=$((SECONDS + 120))
  until output=$("$@" 2>&1); do
    ((SECONDS < end)) || die "Timed out: $*" "$output"
    sleep 0.2
  done
}

isolate() {
  local file
  hostname ctl
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir etc home
  # node0 is left out: only Slurm knows its address.
  printf '%s\n' "127.0.0.1 localhost" "$NET.1 ctl" >etc/hosts
  for file in 1 2 3 4 5; do echo "$NET.1$file node$file"; done >>etc/hosts
  echo "nameserver 127.0.0.1" >etc/resolv.conf
  # Root gets an empty home and an unlocked account, so that ssh sessions read neither the real ~/.ssh nor ~/.profile.
  sed "s|^root:.*|root:x:0:0:root:$WORK/home:/bin/bash|" /etc/passwd >etc/passwd
  echo 'root:*:::::::' >etc/shadow
  for file in etc/*; do
    # resolv.conf may be a link into the hidden /run.
    if [ -e "/$file" ]; then mount --bind "$file" "/$file"; fi
  done
  ip link set lo up
  # Slurm's daemons need an address besides 127.0.0.1. A fixed MAC keeps the bridge from changing it as ports join.
  ip link add br0 address 02:00:00:00:00:01 type bridge
  ip addr add "$NET.1/24" dev br0
  ip link set br0 up
}

configure() {
  local gpu
  mkdir state dev other other/state
  for gpu in {0..15}; do ln -s /dev/null "dev/gpu$gpu"; done
  echo "Name=gpu Type=fake File=$WORK/dev/gpu[0-15]" >gres.conf
  # cred_expire is also how long a requeued job waits. AccountingStoreFlags is unset, as on most clusters.
  cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=ctl
SlurmUser=root
AuthType=auth/munge
AuthInfo=cred_expire=5
StateSaveLocation=$WORK/state
SlurmdSpoolDir=$WORK/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$WORK/log/slurmctld.log
SlurmdLogFile=$WORK/log/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
ReturnToService=1
KillWait=10
MinJobAge=2
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=ctl
AccountingStorageTRES=gres/gpu
AccountingStorageEnforce=associations,limits,qos
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=64 RealMemory=64000 Features=fast Gres=gpu:fake:16
CONF
  # A second cluster, which shares the login node and the accounting.
  sed -e "s|^ClusterName=.*|ClusterName=other\nSlurmctldPort=6827|" -e "s|$WORK/state|$WORK/other/state|" \
    -e "s|slurmctld\.|slurmctld-other.|" slurm.conf >other/slurm.conf
  printf '%s\n' NodeName=node5 "PartitionName=far Nodes=node5 Default=YES MaxTime=2:00:00" >>other/slurm.conf
  cp gres.conf other
  cat >>slurm.conf <<CONF
NodeName=node0 NodeAddr=$NET.10
NodeName=node[1-4]
PartitionName=gpu Nodes=node[1-2] Default=YES MaxTime=1-0 State=UP
PartitionName=spare Nodes=node3 DefCpuPerGPU=3 State=UP
PartitionName=odd Nodes=node0,node2 DefCpuPerGPU=6 State=UP
PartitionName=scavenge Nodes=node4 GraceTime=15 State=UP
PartitionName=urgent Nodes=node4 PriorityTier=10 State=UP
CONF
  install -m 600 /dev/stdin slurmdbd.conf <<CONF
AuthType=auth/munge
DbdHost=ctl
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
PidFile=/run/slurmdbd.pid
LogFile=$WORK/log/slurmdbd.log
CONF
}

# On its default socket: /run is private, so no client needs a setting.
munge() {
  mkdir /run/munge
  mungekey --create --keyfile /run/munge/key
  munged --key-file /run/munge/key --seed-file /run/munge/seed --log-file /run/munge/log --pid-file /run/munge/pid
}

accounting() {
  local database=(--no-defaults --user=root --datadir="$WORK/db" --innodb-log-file-size=16M)
  mkdir db /run/mysqld
  # slurmdbd starts without the system tables too, but then users inherit no QOS.
  mariadb-install-db "${database[@]}" --skip-test-db >log/mariadb-install.log 2>&1 || die "$(<log/mariadb-install.log)"
  mariadbd "${database[@]}" --socket=/run/mysqld/mysqld.sock --bind-address=127.0.0.1 --skip-grant-tables \
    --innodb-flush-log-at-trx-commit=0 --debug-no-sync >log/mariadb.log 2>&1 &
  retry mariadb --no-defaults --socket=/run/mysqld/mysqld.sock -e 'select 1'
  # A test keeps it away by making this file and shutting it down.
  while :; do
    [ -e no-accounting ] || slurmdbd -D || true
    sleep 0.5
  done >/dev/null 2>&1 &
  retry sacctmgr -n list cluster
  sacctmgr -i add cluster test,other
  sacctmgr -i add qos long Flags=PartitionTimeLimit
  sacctmgr -i add qos two MaxSubmitJobsPerUser=2
  sacctmgr -i add account lab qos=normal,long,two defaultqos=normal
  sacctmgr -i add user root,nobody account=lab
  sacctmgr -i modify user root set defaultaccount=lab
}

# Each node has its own hostname and network stack, so a wrong MASTER_ADDR fails as it would on a real cluster.
node() {
  local name=node$1
  mkdir "spool-$name"
  ip netns add "$name"
  ip link add "v$1" type veth peer name eth0 netns "$name"
  ip link set "v$1" master br0 up
  ip -n "$name" addr add "$NET.1$1/24" dev eth0
  ip -n "$name" link set eth0 up
  ip -n "$name" link set lo up
  # Not `ip netns exec`: that remounts /sys, and slurmd does not start without /sys/fs/cgroup.
  nsenter --net="/run/netns/$name" unshare --uts sh -c "hostname $name; exec slurmd -D" >/dev/null 2>&1 &
}

login() {
  local key
  mkdir -m 700 ssh /run/sshd
  for key in host root; do ssh-keygen -q -t ed25519 -N '' -C "$key" -f "ssh/$key"; done
  echo "login $(<ssh/host.pub)" >ssh/known_hosts
  cat >ssh/sshd_config <<CONF
ListenAddress 127.0.0.1:22
HostKey $WORK/ssh/host
AuthorizedKeysFile $WORK/ssh/root.pub
AllowUsers root
AuthenticationMethods publickey
# WORK is usually under /tmp, which anyone may write to.
StrictModes no
MaxStartups 100
PidFile none
SetEnv SLURM_CONF=$SLURM_CONF
Subsystem sftp internal-sftp
CONF
  cat >ssh/config <<CONF
Host login
  HostName 127.0.0.1
  User root
  IdentityFile $WORK/ssh/root
  IdentitiesOnly yes
  IdentityAgent none
  HostKeyAlias login
  UserKnownHostsFile $WORK/ssh/known_hosts
  GlobalKnownHostsFile /dev/null
  StrictHostKeyChecking yes
  UpdateHostKeys no
CONF
  /usr/sbin/sshd -f "$WORK/ssh/sshd_config" -E "$WORK/log/sshd.log" || die "$(<log/sshd.log)"
}

idle() { [ "$(sinfo -h -o "%D %t")" = "5 idle" ] && sinfo -M other -h -o %t | grep -qx idle; }

isolate
configure
munge
login
accounting
mark accounting
"$HERE/../revive.sh" slurmctld -D >/dev/null 2>&1 &
SLURM_CONF=$WORK/other/slurm.conf /usr/sbin/slurmctld -D >/dev/null 2>&1 &
retry grep -q 'Running as primary' log/slurmctld.log
retry grep -q 'Running as primary' log/slurmctld-other.log
for number in 0 1 2 3 4; do node $number; done
SLURM_CONF=$WORK/other/slurm.conf node 5
retry idle
mark nodes
retry ssh -F ssh/config -o BatchMode=yes login sinfo
touch ready
exec sleep infinity
