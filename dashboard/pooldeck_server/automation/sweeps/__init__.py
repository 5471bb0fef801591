"""Searches for parameters. A sweep is a run, and each trial is a job in a child run."""
