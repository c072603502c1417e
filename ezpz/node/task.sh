#!/bin/sh
# task.sh PYTHON RANK_VARIABLE TASKS_PER_NODE START_TIMEOUT FOLDER RUN COMMAND...
# The launcher runs this for every rank. A node's first task becomes its agent. The others
# check in with the agent, wait at its gate, and run their ranks. So each rank keeps its task's MPI
# descriptors, cores and GPU mask. If the launch may retry, they then wait at the next gate.
# shellcheck disable=SC3067 # Every sh in use has -O.
eval "RANK=\${$2:?is not set by the launcher}"
LOCAL_RANK=$((RANK % $3)) GROUP_RANK=$((RANK / $3))
export RANK LOCAL_RANK GROUP_RANK NODE_RANK="$GROUP_RANK" ROLE_RANK="$RANK"
ezpz_python=$1 ezpz_most_looks=$(($4 * 10 + 50)) ezpz_usual=$5 ezpz_run=$6-$GROUP_RANK
shift 6

if [ ! -x "$ezpz_python" ]; then
  echo "ezpz: $(hostname) has no $ezpz_python" >&2
  exit 1
fi
if [ "$LOCAL_RANK" = 0 ]; then
  exec "$ezpz_python" -I -S "${0%/*}/entry.py" ezpz.node.agent GROUP_RANK "$ezpz_run" "$@"
fi

has_gate() {
  ezpz_node=$1/runs/$ezpz_run
  [ -O "$1" ] && [ ! -L "$1" ] && [ -p "$ezpz_node/gate" ]
}

# If someone else has taken the usual folder's name, the agent's has a number after it.
find_agent() {
  has_gate "$ezpz_usual" && return
  for ezpz_other in "$ezpz_usual"-*; do has_gate "$ezpz_other" && return; done
  return 1
}

exec 2>/dev/null
trap '' USR1 USR2 ALRM XCPU
ezpz_looks=0
until find_agent; do
  ezpz_looks=$((ezpz_looks + 1))
  [ $ezpz_looks -le $ezpz_most_looks ] || exit 1
  if [ $ezpz_looks -lt 50 ]; then sleep 0.01; else sleep 0.1; fi
done

# MPI cannot be initialised twice in one run of the launcher. The first call begins to watch.
may_run_again() {
  [ -p "$ezpz_gate" ] && { [ -z "$PMI_FD" ] || "$ezpz_python" -I -S "${0%/*}/pmi.py"; }
}

command -v setsid >/dev/null && ezpz_detach=setsid || ezpz_detach=
ezpz_gate=$ezpz_node/gate ezpz_starts=0
while :; do
  # Opened for reading and writing, a pipe cannot block. The gate gives each task a newline, or ends
  # when the agent does.
  echo "waits $LOCAL_RANK $$" 1<>"$ezpz_node/events"
  # The first opening keeps the second from blocking. As one command, bash would keep both open.
  (exec <>"$ezpz_gate" && exec <"$ezpz_gate" && read -r _) || exit 0
  # Each start has its own gate, or a quick task could take a slow one's newline.
  ezpz_starts=$((ezpz_starts + 1))
  ezpz_gate=$ezpz_node/gate$ezpz_starts

  # Signals are for the rank, and the agent passes on those that Slurm sends to tasks alone.
  # The rank leaves this process group, which a launcher kills when it gets a signal itself.
  # Its watcher holds the agent's pipe open, which a cleaner of /tmp may remove.
  trap : HUP INT QUIT TERM USR1 USR2 ALRM XCPU
  [ $ezpz_starts -gt 1 ] || may_run_again || ezpz_gate=
  # shellcheck disable=SC2016
  $ezpz_detach /bin/sh -c '
    trap : HUP INT QUIT TERM USR1 USR2
    echo "task $LOCAL_RANK $$"
    /bin/sh "$0/rank"
    echo "exit $LOCAL_RANK $?"' "$ezpz_node" 1<>"$ezpz_node/events"
  trap - HUP INT QUIT TERM
  trap '' USR1 USR2 ALRM XCPU
  # A failure is for ezpz to handle; a launcher would kill the other ranks outright.
  may_run_again || exit 0
done
