"""Registers Pooldeck's plugins. A plugin with the same name as one of Metaflow's replaces it."""

# Import the names and not the module, which Metaflow would export as one of its own.
from metaflow_extensions.pooldeck.settings import ON, can_solve, current, is_in_step

_HOME = "metaflow_extensions.pooldeck"
_DECLARING, _KINDS = f"{_HOME}.environments.decorators", f"{_HOME}.environments.kinds"

# These are always registered, so that a flow that uses them can be imported without signing in.
STEP_DECORATORS_DESC = [
    ("pool", f"{_HOME}.decorators.PoolDecorator"),
    ("gpu_profile_internal", f"{_HOME}.profilers.decorator.GpuProfileDecorator"),
    ("anaconda", f"{_DECLARING}.AnacondaStep"),
    ("conda", f"{_DECLARING}.CondaStep"),
    ("pypi", f"{_DECLARING}.PypiStep"),
]
FLOW_DECORATORS_DESC = [
    ("anaconda_base", f"{_DECLARING}.AnacondaFlow"),
    ("conda_base", f"{_DECLARING}.CondaFlow"),
    ("pypi_base", f"{_DECLARING}.PypiFlow"),
]
ENVIRONMENTS_DESC = [("anaconda", f"{_KINDS}.Anaconda"), ("fast-bakery", f"{_KINDS}.FastBakery")]

if current.mode == ON and (is_in_step() or can_solve()):
    ENVIRONMENTS_DESC += [("conda", f"{_KINDS}.Conda"), ("pypi", f"{_KINDS}.Pypi"), ("uv", f"{_KINDS}.Uv")]

if current.mode == ON:
    STEP_DECORATORS_DESC += [
        ("kubernetes", f"{_HOME}.decorators.KubernetesDecorator"),
        ("batch", f"{_HOME}.decorators.BatchDecorator"),
    ]
    METADATA_PROVIDERS_DESC = [("pooldeck", f"{_HOME}.provider.Provider")]
    DATASTORES_DESC = [("pooldeck", f"{_HOME}.datastore.Storage")]
    DATACLIENTS_DESC = [("pooldeck", f"{_HOME}.includes.IncludeClient")]
