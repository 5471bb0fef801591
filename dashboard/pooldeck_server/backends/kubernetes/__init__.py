"""Kubernetes pools."""
