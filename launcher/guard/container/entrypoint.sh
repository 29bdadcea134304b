# Usage: entrypoint.sh STOP_SIGNAL program|group COMMAND...
#
# Runs a job's command, passes signals on to it or to its whole process group, and records how it ended.
# A job that saves a checkpoint on SIGTERM often exits with 0, so the exit code alone does not tell.

# Under other shells, a command in the background cannot be interrupted. -p leaves bash's start-up files to the command.
[ -z "$BASH_VERSION" ] && command -v bash >/dev/null && exec bash -p "$0" "$@"

launch_stop_signal=$1 launch_receiver=$2 launch_was_stopped=
shift 2
# A bare shell as the image's entrypoint would take the next word for a script.
case ${1##*/}:$2 in sh:/bin/sh | bash:/bin/sh) shift ;; esac

pass_on() {
  launch_was_woken=yes
  case $1 in 2 | 3 | 15 | "$launch_stop_signal") launch_was_stopped=stopped ;; esac
  if [ "$launch_receiver" = group ]; then
    trap '' "$1"
    kill "-$1" 0
    trap "pass_on $1" "$1"
  else
    kill "-$1" "$launch_child" 2>/dev/null
  fi
}

# A command in the background would read from /dev/null. Nobody could continue one that Ctrl-Z has stopped.
exec 4<&0
[ -t 0 ] && trap '' TSTP
(trap - INT QUIT; exec "$@" <&4 4<&-) &
launch_child=$!
exec 3>&2 2>/dev/null
for number in 1 2 3 10 12 14 15 "$launch_stop_signal"; do trap "pass_on $number" "$number"; done
# A terminal sends these to the command itself, and a debugger goes on after them.
[ -t 0 ] && trap launch_was_woken=yes 2 3

launch_was_woken=yes
while [ "$launch_was_woken" ]; do
  launch_was_woken=
  wait "$launch_child"
  launch_code=$?
done

# The command's start empties this file; see `reporting_its_start` in guard/folder.py.
if [ -z "$launch_was_stopped" ] && read -r launch_problem <"${0%/*}/reports/not-started"; then
  echo "error: $launch_problem" >&3
  [ "$launch_code" = 0 ] && launch_code=65
fi

echo "$launch_code $launch_was_stopped" >"${0%/*}/reports/ending"
# So the container's own 0 means success, even where the disk had no room for that line.
[ "$launch_was_stopped" ] && [ "$launch_code" = 0 ] && exit 143
exit "$launch_code"
