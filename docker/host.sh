#!/usr/bin/env bash
# Makes a container a host for `hvdclip launch`: runs sshd without root, accepting the keys in
# ~/.ssh/authorized_keys. On SIGTERM, the container's workers leave their job before sshd ends.
set -euo pipefail
keys=$(mktemp -d)
ssh-keygen -q -t ed25519 -N '' -f "$keys/host"

# sshd gives a session none of the container's variables. They go through a private file, because
# as options they would show secrets in the process list.
(
  unset "${!SSH_@}" PWD OLDPWD SHLVL
  export -p
  # shellcheck disable=SC2016
  echo 'eval "${SSH_ORIGINAL_COMMAND:-exec bash -l}"'
) >"$keys/session"

/usr/sbin/sshd -D -e -f /dev/null -h "$keys/host" -p "${SSH_PORT:-2222}" \
  -o "ListenAddress=${SSH_ADDRESS:-0.0.0.0}" -o "PidFile=$keys/pid" \
  -o "AuthorizedKeysFile=${SSH_AUTHORIZED_KEYS:-.ssh/authorized_keys}" \
  -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no -o StrictModes=no \
  -o "ForceCommand=exec bash ${keys@Q}/session" -o MaxStartups=256 -o LogLevel=ERROR &
sshd=$!

leaves() {
  local children child
  children=$(pgrep -P "$1" || true)
  for child in $children; do
    if [[ $(cat "/proc/$child/comm") == sshd* ]]; then leaves "$child"; else echo "$child"; fi
  done
}

drain() {
  workers=$(leaves $sshd)
  kill $sshd
  for worker in $workers; do kill -TERM "$worker" || true; done
  for worker in $workers; do tail --pid="$worker" -f /dev/null; done
  exit 143 # Kubernetes never restarts a worker pod that has succeeded.
}
trap drain TERM INT
wait $sshd
