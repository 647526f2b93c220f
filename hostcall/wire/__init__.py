"""What jobs, the daemon and clients agree on. Private to the three packages."""

# Of both sockets. Raise it with any change that the other side would refuse or misread.
PROTOCOL = 3
