#!/usr/bin/env bash
# usage: run.sh COMMAND...
# Runs a command in a new Airflow that is removed afterwards, and exits as the command does.

# The sourced script calls the install.sh, up.sh and down.sh beside $0, unless TEST_KUBECONFIG is set.
unset TEST_KUBECONFIG
# shellcheck source=/dev/null
source "$(dirname "$0")/../kubernetes/run.sh"
