"""`hostcall top`. Feeds ask the daemons on threads of their own, and panes draw their answers."""
