# Bash reads this before each script. For the task's own, it notes what could make a 0 mean "never ran".
[[ -n ${GYMWRIGHT_BASH_ENV-} ]] && . "$GYMWRIGHT_BASH_ENV"
[[ $0 != /tests/* ]] && return # not with `||`, or the script would begin with a status of 1

_trace() { printf '%s\t%s\0' "$1" "${2:0:500}" >> /logs/verifier/.trace; }

# Notes how a command ended, if that may matter: its status, an id, and its text.
_trace_status() {
  [[ $1 == @(124|126|127|137) || $3 == *@(install|pytest|uv|npx)* ||
    ($3 == *@(curl|wget)* && ($1 != 0 || $3 != *@(localhost|127.)*)) || -n ${_traced_noted[$4]-} ]] || return 0
  _trace "$1 $2" "$3"
  _traced_noted[$4]=1
}

# A subshell turns into its last command, so only its parent sees how that ended. The subshell leaves it the
# text in a file. An EXIT trap would see it too, but would change what `(server) & kill $!` kills.
_trace_subshell() {
  local file=/logs/verifier/.subshell.$$ pid text
  if [[ -s $file ]] && IFS=' ' read -r pid text < $file && [[ $pid == "$BASHPID" || ! -e /proc/$pid ]]; then
    [[ $pid == @($BASHPID|"${!:-}") ]] || _trace "$2 $pid" "$text"
    : >| $file
  fi
  [[ $BASHPID == "$$" || $1 != *install* ]] || echo "$BASHPID $1" >| $file
}

# Runs before each command, with its file, its text, the statuses of the last pipeline, and $_ to preserve it.
# Those statuses belong to the last commands at this depth of function calls, so each depth keeps its last
# eight. Inside a pipeline they are stale, so a later note on a command replaces an earlier one.
_trace_command() {
  [[ $1 == /.gymwright/guard.sh ]] && return 1
  local status slot text=$2 final= depth=${#FUNCNAME[@]}
  local count=${_traced_count[depth]-8}
  local at=$((count - $# + 3)) last=$((depth * 8 + (count - 1 & 7)))
  # The parent of `( ... )` runs no trap for it, and will take its status for that of the command before.
  [[ $BASHPID == "$_traced_pid" || ${_traced[last]-} == *@('$('|'`'|'<(')* ]] || final=!
  if ((depth > _traced_depth)); then # nothing has run at this depth yet
    for slot in {0..7}; do _traced[depth * 8 + slot]= _traced_noted[depth * 8 + slot]=; done
    [[ $text != "$_traced_text" ]] || text= # a function's entry repeats the call
  else
    for status in "${@:3:$#-3}"; do
      slot=$((depth * 8 + (at & 7)))
      _trace_status "$status" "$_traced_pid.$depth.$at$final" "${_traced[slot]-}" $slot
      at=$((at + 1))
    done
  fi
  _trace_subshell "$2" "$3"
  [[ ${1:-/tests/} == @(/tests/*|"$BASH_SOURCE"|"$_traced_file") ]] || { _trace source "$1"; _traced_file=$1; }
  [[ $PATH == "$_traced_path" ]] || _trace path "$PATH"
  [[ $PWD == "$_traced_folder" ]] || _trace folder "$PWD"
  [[ $BASHPID != "$$" ]] || _traced_seen[-$2]=
  slot=$((depth * 8 + (count & 7)))
  _traced[slot]=$text _traced_noted[slot]= _traced_count[depth]=$((count + 1))
  _traced_text=$2 _traced_depth=$depth _traced_pid=$BASHPID _traced_path=$PATH _traced_folder=$PWD
}
declare -A _traced_seen
_traced=() _traced_noted=() _traced_count=() _traced_text= _traced_depth=0 _traced_pid=$BASHPID
_traced_file= _traced_path= _traced_folder=$PWD

command_not_found_handle() {
  _trace missing "$1" 2> /dev/null
  echo "$0: $1: command not found" >&2
  return 127
}

# A project that the agent made must not choose the environment that `uv run` starts the tests in.
if [[ -n ${GYMWRIGHT_NO_UV_PROJECT-} ]]; then
  uv() {
    if [[ ${1-} == run ]]; then set -- run --no-project "${@:2}"; fi
    UV_NO_CONFIG=1 command uv "$@"
  }
fi

# The DEBUG trap runs before these, and so sees how the last command ended. `ran` shows which branches were taken.
trap '{ trap - DEBUG RETURN; _trace progress ${#_traced_seen[@]} || :
  printf "ran\t%.500s\0" "${!_traced_seen[@]}" >> /logs/verifier/.trace || :; } 2> /dev/null' EXIT
trap '{ : "$_"; } 2> /dev/null' RETURN
set -o functrace
_guard_command() { :; }
[[ -z ${GYMWRIGHT_HELD-} ]] || . /.gymwright/guard.sh
trap '{ _trace_command "${BASH_SOURCE-}" "$BASH_COMMAND" "${PIPESTATUS[@]}" "$_" &&
  _guard_command "${BASH_SOURCE-}" "$BASH_COMMAND" "$@" "$_" || :; } 2> /dev/null' DEBUG
