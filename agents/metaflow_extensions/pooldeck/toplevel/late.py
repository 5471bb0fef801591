"""Metaflow copies this module's names into its own, except for these forms."""

from metaflow_extensions.pooldeck.patches import apply as __apply__
from pooldeck import __version__ as __version__

__mf_extensions__ = "pooldeck"

__apply__()
