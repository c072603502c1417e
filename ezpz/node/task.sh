#!/bin/sh
# task.sh PYTHON RANK_VARIABLE RANKS_PER_NODE RUN COMMAND...: every task of the launcher.
# A node's first task starts its keeper. The others wait for the keeper's start script, and run it.
# Each keeps its own MPI descriptors, cores and GPU mask.
eval "RANK=\${$2:?is not set by the launcher}"
LOCAL_RANK=$((RANK % $3)) GROUP_RANK=$((RANK / $3))
export RANK LOCAL_RANK GROUP_RANK NODE_RANK="$GROUP_RANK" ROLE_RANK="$RANK"
ezpz_python=$1 ezpz_node=$4-$GROUP_RANK
shift 4

if [ ! -x "$ezpz_python" ]; then
  echo "ezpz: $(hostname) has no $ezpz_python" >&2
  exit 1
fi
if [ "$LOCAL_RANK" = 0 ]; then
  exec "$ezpz_python" -I -S "${0%/*}/entry.py" ezpz.node.agent "$ezpz_node" "$@"
fi

exec 2>/dev/null
ezpz_polls=0 ezpz_keeper=
# shellcheck disable=SC3067 # Every sh in use has -O.
until [ -O "${ezpz_node%/*/*}" ] && [ -O "$ezpz_node/start" ]; do
  [ -n "$ezpz_keeper" ] || read -r ezpz_keeper <"$ezpz_node/keeper"
  # The keeper bounds this wait, and has a minute to appear.
  if [ -n "$ezpz_keeper" ]; then
    [ -d "$ezpz_node" ] && kill -0 "$ezpz_keeper" || exit 0
  elif [ $ezpz_polls -gt 650 ]; then
    exit 1
  fi
  if [ $((ezpz_polls += 1)) -lt 50 ]; then sleep 0.01; else sleep 0.1; fi
done

# Signals are for the rank.
trap : HUP INT QUIT TERM USR1 USR2
/bin/sh "$ezpz_node/start"
# A failure is for ezpz to handle; a launcher would kill the other ranks outright.
exit 0
