"""The first word of each line that a courier writes to its script."""

# Work goes on. A number follows: the seconds by which the next news may be later than usual.
PROGRESS = "progress"
# Words for the user follow.
NOTICE = "notice"
# It will do nothing more for this run. Words for the user may follow.
DONE = "done"
