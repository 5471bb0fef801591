"""Signals for the areas that depend on `tracking`, which cannot import them.

Each signal is sent inside the transaction that causes it, and a receiver's exception rolls that back.
"""

from django.dispatch import Signal

# An attempt has reported its exit. Receivers get `attempt` and `now`.
attempt_ended = Signal()
# Runs have reached a final state. Receivers get `runs` and `now`, and must take no other run's lock.
runs_ended = Signal()
# An attempt's GPUs have become idle. Receivers get `attempt`, `job` and `now`.
gpus_went_idle = Signal()
# A task of a run that may have ended gets a new attempt outside a pool. Receivers get `run`.
task_reopened = Signal()
# The rows of deleted runs are about to be removed. Receivers get `run_ids` and a `cascade`. They do a bounded step,
# and return whether they are ready. The signal is sent again in each slice.
runs_deleting = Signal()
# Tasks outside any pool were told to stop. Receivers get the `tasks`, some of which may be on pools.
tasks_stopping = Signal()
# A script says which versions of the registry its run has used. Receivers get `run` and `uses`.
versions_used = Signal()
