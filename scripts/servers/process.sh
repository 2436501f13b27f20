# shellcheck shell=bash disable=SC2034,SC2154 # Variables are shared with scripts/brokers.
# Starting and stopping processes. A ROLE, such as "server", names the files
# ROLE.pid and ROLE.log in $dir.

# lock NAME: held until the calling subshell ends.
lock() {
  local fd
  need flock util-linux
  mkdir -p "$cache/locks"
  exec {fd}>"$cache/locks/$1"
  flock "$fd"
}

# wait_for SECONDS COMMAND...
wait_for() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.2
  done
}

# Prints "PID START_TIME BOOT_ID", which a reused pid cannot match.
identity() {
  local stat fields
  { stat=$(<"/proc/$1/stat"); } 2>/dev/null || return 1
  read -ra fields <<<"${stat##*) }"
  # A zombie holds its ports and files until its last thread has gone.
  [[ ${fields[0]} != Z || ${fields[17]} -gt 1 ]] || return 1
  echo "$1 ${fields[19]} $(</proc/sys/kernel/random/boot_id)"
}

# running IDENTITY
running() { [[ -n $1 && $(identity "${1%% *}") == "$1" ]]; }
ended() { ! running "$1"; }

# signal SIGNAL IDENTITY
signal() {
  if running "$2"; then
    kill "-$1" "${2%% *}" 2>/dev/null || true
  fi
}

recorded() { cat "$dir/$1.pid" 2>/dev/null || true; }
alive() { running "$(recorded "$1")"; }

# spawn ROLE [VARIABLE=VALUE...] COMMAND...
spawn() {
  local role=$1 fd
  shift
  (
    cd "$dir" || exit
    # An inherited pipe or lock would keep the caller waiting for the server.
    for fd in "/proc/$BASHPID/fd/"*; do
      fd=${fd##*/}
      ((fd <= 2)) || exec {fd}>&-
    done
    # Tests create thousands of queues and topics.
    ulimit -Sn hard
    # The caller's RABBITMQ_*, PG* and JAVA_* settings are not for these servers.
    exec setsid env -i PATH="$PATH" HOME="$dir" LANG=C.UTF-8 "$@"
  ) </dev/null &>"$dir/$role.log" &
  identity $! >"$dir/$role.pid" || true
}

# stop ROLE SIGNAL
stop() {
  local process
  process=$(recorded "$1")
  signal "$2" "$process"
  wait_for 60 ended "$process" || crash "$1"
  rm -f "$dir/$1.pid"
}

# Stops a process and its descendants, so that none can fork or react to the
# death of another, and prints their identities.
freeze() {
  local child
  running "$1" || return 0
  signal STOP "$1"
  echo "$1"
  for child in $(pgrep -P "${1%% *}"); do
    freeze "$(identity "$child")"
  done
}

# crash ROLE. PostgreSQL's children leave its process group, so walk the tree.
crash() {
  local process tree
  need pgrep procps
  mapfile -t tree < <(freeze "$(recorded "$1")")
  for process in "${tree[@]}"; do
    signal KILL "$process"
  done
  for process in "${tree[@]}"; do
    wait_for 60 ended "$process" || die "$name: pid ${process%% *} survived SIGKILL"
  done
  rm -f "$dir/$1.pid"
}

# http URL [CURL_OPTION...]
http() { curl -q --silent --fail --noproxy '*' --max-time 10 "$@"; }

# exchange PORT REQUEST LENGTH: sends REQUEST, written with \x escapes, and
# prints the first LENGTH bytes of the answer in hex.
exchange() (
  exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
  printf %b "$2" >&3
  timeout 10 head -c "$3" <&3 | od -An -v -tx1 | tr -d ' \n'
)
