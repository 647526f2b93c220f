"""What `hostcall run` costs a healthy program."""
