"""Lets users into their running jobs: commands, shells, ports, notebooks and stack dumps."""
