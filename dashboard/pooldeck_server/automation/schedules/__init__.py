"""Starts jobs and sweeps by the clock, after other flows, or when an alias moves."""
