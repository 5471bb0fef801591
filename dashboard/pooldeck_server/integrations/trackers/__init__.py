"""What the protocols of W&B and MLflow share."""
