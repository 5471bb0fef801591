"""Reports: Markdown with panels, live or frozen, with read-only links for people who have no account."""
