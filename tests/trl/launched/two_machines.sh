#!/usr/bin/env bash
# Runs a command as ranks 0 and 1 of two "machines": network namespaces joined by a cable, each of which sees
# only its own one of the folders machine0 and machine1. Run this in a new network namespace, which is the first.
set -euo pipefail
PATH="$PATH:/usr/sbin:/sbin"

if [ -n "${RANK:-}" ]; then
  until ip link show "cable$RANK" > /dev/null 2>&1; do sleep 0.05; done
  ip address add "10.0.0.$((RANK + 1))/24" dev "cable$RANK"
  ip link set lo up
  ip link set "cable$RANK" up
  mount -t tmpfs none "machine$((1 - RANK))"
  cd "machine$RANK"
  export XDG_CACHE_HOME=$PWD/cache TMPDIR=$PWD GLOO_SOCKET_IFNAME=cable$RANK
  export WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=10.0.0.1 MASTER_PORT=29500
  exec "$@"
fi

RANK=1 unshare --net --mount bash "$0" "$@" &
other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add cable0 type veth peer name cable1 netns $other
RANK=0 unshare --mount bash "$0" "$@"
wait $other
