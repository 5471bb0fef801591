"""Everything of Pooldeck that runs on users' machines."""

__version__ = "0.1.0"
