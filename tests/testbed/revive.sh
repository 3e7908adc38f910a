#!/usr/bin/env bash
# usage: revive.sh COMMAND...
# Runs a daemon, and like a service manager starts it again two seconds after a SIGKILL. Any other end is final.
while "$@"; status=$?; ((status == 137)); do sleep 2; done
exit $status
