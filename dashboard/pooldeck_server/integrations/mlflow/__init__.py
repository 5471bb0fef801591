"""Serves MLflow's REST protocol for tracking, artifacts and the model registry."""
