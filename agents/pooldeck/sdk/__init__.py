"""What code inside a task uses to report."""
