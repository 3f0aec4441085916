# The keeper's second program. "$@" runs a module of this package, 0 to 2 are the server's pipes,
# 3 is LAUNCH_FD and 4 is STATUS_FD.

sweep() {
    # Another signal must not end the interpreter while it starts.
    trap '' HUP INT TERM
    # Most servers leave nothing behind, and then no interpreter is needed. While the list of
    # children changes, the kernel may skip a later entry, but never the first. If it has no such
    # list, the redirection fails and the sweep runs.
    { read -r children; [ -n "$children" ] || exit 0; } 2>/dev/null </proc/thread-self/children
    exec "$@" sweep "$!"
}
trap 'sweep "$@"' HUP INT TERM
trap '' PIPE

# A background command gets /dev/null for its input, unless it is given another descriptor.
exec 5<&0
"$@" launch <&5 4>&- 5<&- &
exec </dev/null >/dev/null 2>&1 3>&- 5<&-

# While it waits for one child, a shell reaps the adopted ones too.
wait "$!"
echo "$?" >&4
sweep "$@"
