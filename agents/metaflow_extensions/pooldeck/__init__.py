"""Pooldeck's extension of Metaflow. docs/metaflow.md says what it does, and `patches` what it relies on."""
