"""The Estimator, its metrics and its triggers, under the names that Orca has for them."""
