#!/usr/bin/env bash
# usage: cluster.sh WORK AIRFLOW
# Runs inside the namespaces: PostgreSQL, the API server, the DAG processor, and the scheduler with its local executor.
set -euo pipefail
cd "$1"
ip link set lo up
hostname localhost
mkdir dags bundle bin home

# The one worker has GPUs that exist only in name, enough for several tests at once.
printf '#!/bin/sh\nfor n in $(seq 0 31); do echo "$n, GPU-$n, fake"; done\n' >bin/nvidia-smi
chmod +x bin/nvidia-smi
echo '{"admin": "test", "viewer": "test"}' >passwords.json
export PATH=$1/bin:$2/bin:$PATH AIRFLOW_HOME=$1 TRAINSTACK_LOCKS=$1/locks SCARF_ANALYTICS=false DO_NOT_TRACK=1 \
  AIRFLOW__CORE__LOAD_EXAMPLES=false AIRFLOW__CORE__EXECUTOR=LocalExecutor AIRFLOW__CORE__PARALLELISM=20 \
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS=admin:admin,viewer:viewer \
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE=$1/passwords.json \
  AIRFLOW__API__HOST=127.0.0.1 AIRFLOW__API__WORKERS=1 AIRFLOW__API__BASE_URL=http://127.0.0.1:8080 \
  AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL=1 AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL=3600 \
  AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME=0.5
# Beside the DAGs folder there is a local bundle, as a site that takes its DAGs from Git would add for trainstack.
local_bundle=airflow.dag_processing.bundles.local.LocalDagBundle
export AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST="[
  {\"name\": \"dags-folder\", \"classpath\": \"$local_bundle\", \"kwargs\": {}},
  {\"name\": \"trainstack\", \"classpath\": \"$local_bundle\", \"kwargs\": {\"path\": \"$1/bundle\"}}]"
export AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=postgresql+psycopg2://nobody@127.0.0.1/postgres

# PostgreSQL refuses to run as root, so it gets a user namespace in which root has another name.
postgres=(unshare --map-user=nobody "$2/postgres/bin/pg_ctl" --pgdata database --silent)
"${postgres[@]}" initdb --options "--no-sync --auth=trust --encoding=UTF8"
"${postgres[@]}" start --log log/postgres.log --options "-c fsync=off -c listen_addresses=127.0.0.1 -c unix_socket_directories="
airflow db migrate >log/migrate.log 2>&1

airflow api-server >log/api-server.log 2>&1 &
airflow dag-processor >log/dag-processor.log 2>&1 &
airflow scheduler --skip-serve-logs >log/scheduler.log 2>&1 &
until curl -fsS http://127.0.0.1:8080/api/v2/monitor/health 2>/dev/null | grep -q '"scheduler":{"status":"healthy"'; do
  ((SECONDS < 300)) || { echo "Airflow did not start."; exit 1; }
  sleep 0.5
done
touch ready
exec sleep infinity
