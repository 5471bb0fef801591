"""What a script uses to track its run."""
