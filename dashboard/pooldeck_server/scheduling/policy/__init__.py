"""The plan for one pool, as a pure function of a snapshot. docs/scheduling.md gives its rules."""
