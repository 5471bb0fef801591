"""Loggers for training libraries. Each module imports its library."""
