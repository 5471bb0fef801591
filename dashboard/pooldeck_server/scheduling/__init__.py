"""What may be queued, and where it runs."""
