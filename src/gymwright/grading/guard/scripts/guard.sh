# The test script's side of the guard. Before each command, `_guard_command` defines a function with the name of
# the program that is about to run, and that function starts it through launch.pl.
#
# No `=~` here: it would overwrite the script's BASH_REMATCH.
_guard_held=($GYMWRIGHT_HELD) # reward.txt, reward.json, and the marks for "installing" and "testing"
_guard_defined=()

_guard_event() { : >| "/.gymwright/events/$1"; }

# A script may remove the reward files. Anything else in their place is the submission's.
_guard_link() {
  local file=/logs/verifier/$1
  [[ $file -ef $2 || ! -d /logs/verifier ]] && return
  [[ -e $file || -L $file ]] && _guard_event "tampering it replaced $1"
  : >| "$2"
  _guard_event "running ln"
  PATH=/usr/bin:/bin command ln -sfn "$2" "$file"
}

_guard_links() {
  _guard_link reward.txt "${_guard_held[0]}"
  _guard_link reward.json "${_guard_held[1]}"
}

# Takes the command's file and text, and then the script's own arguments, which the text may refer to.
_guard_command() {
  local - _guard_word _guard_words _guard_rest=${2:0:400} IFS=$' \t\n'
  set +eu -f
  _guard_text=$2 _guard_pid=$BASHPID
  shift 2
  unset -f "${_guard_defined[@]}"
  _guard_defined=()
  _guard_links
  # After an assignment, which may have spaces in it, any word may be the program.
  [[ ${_guard_rest%%[[:space:]]*} == +([A-Za-z0-9_])=* ]] || _guard_rest=${_guard_rest%%[[:space:]]*}
  for _guard_word in $_guard_rest; do
    _guard_word=${_guard_word//[\"\']/}
    # Only plain variables are expanded, which has no side effect.
    [[ $_guard_word == +([A-Za-z0-9_./+~@\$-]|'${'+([A-Za-z0-9_@./:-])?('[@]')'}') ]] || continue
    eval "_guard_words=($_guard_word)" && _guard_intercept "${_guard_words[0]}"
  done
  return 0 # or the trap would change $_
}

_guard_intercept() {
  [[ $1 == +([A-Za-z0-9_./+-]) ]] || return
  if [[ $1 == ?(?(/usr)/bin/)@(cat|?([ef])grep|head|tail|cut|tr|wc|tee|diff|cmp|jq|bc|sort|awk|date|sleep|ls) ]]; then
    _guard_event "running ${1##*/}" # these run nothing of the submission's, and may handle the reward
  elif ! declare -F -- "$1" > /dev/null && ! enable -- "$1" && type -P -- "$1" > /dev/null; then
    eval "$1() { { local -; set +x; } 2> /dev/null; _guard_launch $1 \"\$@\" || return; }" && _guard_defined+=("$1")
  fi
}

# A file that the script moves into the reward's place is copied through the link, which has to stay.
_guard_move() {
  local from=${*: -2:1} to=${*: -1}
  [[ -d $to ]] && to+=/${from##*/}
  [[ -f $from && ($to -ef ${_guard_held[0]} || $to -ef ${_guard_held[1]}) ]] || return
  _guard_event "running cat" && _guard_event "running rm"
  command cat -- "$from" >| "$to" && command rm -f -- "$from"
}

# Its variables have long names because the program would get them in place of exported ones of the script's.
_guard_launch() {
  local IFS=' ' _guard_mode=confined _guard_phase=testing _guard_status=0
  local _guard_words=" $* " _guard_name=${1##*/}
  [[ $_guard_name == mv ]] && _guard_move "$@" && return
  [[ ${_guard_text,,} == *@('<<'|' -c '|' -e '|'>')*reward* || $_guard_words == *reward@(.txt|.json|kit)* ||
    $_guard_words == *@($GYMWRIGHT_WRITERS)* ]] && _guard_mode=trusted
  [[ $_guard_name == @(apt*|dpkg|apk|yum|dnf|cp|mv|rm|ln|sed|patch|git|tar|chmod|mkdir|touch) ||
    $_guard_words == *' '@(install|add|sync|venv)' '* || $_guard_words == @(' sh '|' bash ') ]] &&
    _guard_phase=installing
  [[ $_guard_phase == testing && $_guard_words == *@(pytest|unittest)* ]] && _guard_phase=runner
  {
    if [[ $_guard_phase == installing ]]; then echo >> "${_guard_held[2]}"; else echo >> "${_guard_held[3]}"; fi
    _guard_event "running perl"
    [[ $_guard_mode == confined ]] || _guard_event "running $_guard_name"
  } 2> /dev/null || :
  # In a pipeline or the background, this process must become the program, which `kill $!` is meant for.
  [[ $_guard_phase == runner || $BASHPID == "$_guard_pid" ]] || exec /.gymwright/launch.pl $_guard_mode "$@"
  [[ $_guard_phase == runner ]] && local -x GYMWRIGHT_IS_RUNNER=1
  GYMWRIGHT_IN_SUBSHELL=$((BASHPID != $$)) /.gymwright/launch.pl $_guard_mode "$@" || _guard_status=$?
  [[ $_guard_phase == runner && $_guard_status != 0 ]] && echo failed >> "${_guard_held[3]}"
  _guard_links 2> /dev/null # the redirection of an `if` that follows comes before the next trap
  return $_guard_status
}
