"""Limits that both ends enforce. docs/limits.md lists them for users."""

MIB = 1024**2
GIB = 1024**3

BATCH_BYTES = 4 * MIB
METRIC_NAME_CHARS = 250
LOG_LINE_CHARS = 8192
FACTS_BYTES = 16 * 1024
TEXT_CHARS = 128 * 1024
# Steps and times must survive JavaScript, whose integers end here.
INTEGER = 2**53
ELAPSED_SECONDS = 10 * 365 * 86400
GPUS_PER_NODE = 256

CODE_BYTES = 200 * MIB
CODE_FILES = 50_000
# Zip adds two headers with the path to every file.
CODE_ARCHIVE_BYTES = CODE_BYTES + 32 * MIB
