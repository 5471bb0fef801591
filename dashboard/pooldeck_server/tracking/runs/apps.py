from django.apps import AppConfig


class RunsConfig(AppConfig):
    name = "pooldeck_server.tracking.runs"

    def ready(self) -> None:
        from pooldeck_server.tracking.runs import holds, signals

        signals.runs_ended.connect(lambda runs, **_: holds.handle_ends([run.pk for run in runs]), weak=False)
