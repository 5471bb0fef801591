"""The Django project. docs/architecture.md is its map."""
