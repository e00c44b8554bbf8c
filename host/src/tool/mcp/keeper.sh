# shellcheck shell=sh
# Runs a server ("$@"), and ends all of its processes when it exits or descriptor 3 closes.
# The host holds the other end of that descriptor, so this works even if the host is killed.

end() {
    trap '' TERM
    kill -TERM 0
    # This shell is a subreaper, so whatever has left the process group becomes its child once orphaned.
    # They all get a fifth of a second to heed the signal. Without /proc, only the group is killed.
    round=0
    while [ "$round" -lt 100 ]; do
        children=$$
        read -r children <"/proc/$$/task/$$/children"
        [ -n "$children" ] || break
        if [ "$round" -ge 10 ]; then
            [ "$children" != $$ ] || break
            # shellcheck disable=SC2086 # It is a list.
            kill -KILL $children
        fi
        command -p sleep 0.02
        round=$((round + 1))
    done
    kill -KILL 0
} 2>/dev/null

trap end TERM
unset PWD OLDPWD SHLVL
exec 4<&0
{
    (exec "$@") <&4 4<&-
    echo "(it exited with status $?)" >&2
    kill -TERM $$
} 3<&- &
exec 4<&- </dev/null >/dev/null
read -r _ <&3
end
