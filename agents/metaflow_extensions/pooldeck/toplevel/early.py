"""Makes `metaflow.profilers` ours, unless the extension whose name that is has been installed."""

from importlib.util import find_spec

__mf_promote_submodules__ = [] if find_spec("metaflow_extensions.outerbounds") else ["profilers"]
