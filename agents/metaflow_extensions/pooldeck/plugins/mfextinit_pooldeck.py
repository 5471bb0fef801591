"""A plugin with the name of one of Metaflow's replaces it."""

# Not the module: Metaflow would offer that as one of its own.
from metaflow_extensions.pooldeck.settings import ON, current

_HOME = "metaflow_extensions.pooldeck"

# A flow that names these must import, whether or not its user has signed in.
STEP_DECORATORS_DESC = [
    ("pool", f"{_HOME}.decorators.PoolDecorator"),
    ("gpu_profile_internal", f"{_HOME}.profilers.decorator.GpuProfileDecorator"),
]

if current.mode == ON:
    STEP_DECORATORS_DESC += [
        ("kubernetes", f"{_HOME}.decorators.KubernetesDecorator"),
        ("batch", f"{_HOME}.decorators.BatchDecorator"),
    ]
    METADATA_PROVIDERS_DESC = [("pooldeck", f"{_HOME}.provider.Provider")]
    DATASTORES_DESC = [("pooldeck", f"{_HOME}.datastore.Storage")]
    DATACLIENTS_DESC = [("pooldeck", f"{_HOME}.includes.IncludeClient")]
