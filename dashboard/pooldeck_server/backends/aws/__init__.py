"""AWS Batch pools, and the Auto Scaling groups of agent pools."""
