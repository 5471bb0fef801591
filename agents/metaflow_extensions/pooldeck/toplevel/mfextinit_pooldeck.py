"""Names two modules of this folder: Metaflow loads the first before itself, and the second after."""

# First, since our settings depend on the files that this reads.
import metaflow.metaflow_config  # noqa: F401

from metaflow_extensions.pooldeck.settings import ON, current

module_overrides = "early"
toplevel = "late" if current.mode == ON else None
