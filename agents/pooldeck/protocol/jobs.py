"""What a request for compute may say. docs/scheduling.md explains the modes."""

CYCLE = "cycle"
INTERRUPTIBLE = "interruptible"
DEDICATED = "dedicated"
MODES = (CYCLE, INTERRUPTIBLE, DEDICATED)

MOST_GPUS = 100_000
MOST_NODES = 1000
MOST_RETRIES = 100
HIGHEST_PRIORITY = 100
GPU_TYPE_CHARS = 100
PATH_CHARS = 1000
COMMAND_CHARS = 100_000
