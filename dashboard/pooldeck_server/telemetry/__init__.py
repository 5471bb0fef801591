"""Metrics, readings and logs."""
