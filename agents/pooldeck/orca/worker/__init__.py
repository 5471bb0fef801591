"""One process of an Estimator, under torchrun."""
