"""Names two modules of this folder: Metaflow loads the first before itself, and the second after."""

from metaflow_extensions.pooldeck.settings import ON, current

module_overrides = "early"
toplevel = "late" if current.mode == ON else None
