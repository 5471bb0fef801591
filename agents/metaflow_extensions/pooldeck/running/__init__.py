"""The flow's own process, which starts each step here or on a pool, and reports for those that run here."""
