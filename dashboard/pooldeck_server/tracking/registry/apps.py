from django.apps import AppConfig


class RegistryConfig(AppConfig):
    name = "pooldeck_server.tracking.registry"

    def ready(self) -> None:
        from pooldeck_server.tracking.registry import actions
        from pooldeck_server.tracking.runs import signals

        signals.runs_ended.connect(lambda runs, **_: actions.handle_ends(runs), weak=False)
        signals.versions_used.connect(lambda run, uses, **_: actions.add_reported_uses(run, uses), weak=False)
