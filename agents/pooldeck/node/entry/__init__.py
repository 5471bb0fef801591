"""Serves one entry into a running task: a command, a port or its stacks. The supervisor starts this for each."""
