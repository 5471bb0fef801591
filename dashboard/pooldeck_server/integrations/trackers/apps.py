from django.apps import AppConfig


class TrackersConfig(AppConfig):
    name = "pooldeck_server.integrations.trackers"

    def ready(self) -> None:
        from pooldeck_server.integrations.trackers import endings
        from pooldeck_server.tracking.runs import signals

        signals.runs_ended.connect(lambda runs, **_: endings.handle_ends(runs), weak=False)
        signals.tasks_stopping.connect(lambda tasks, **_: endings.handle_stop(tasks), weak=False)
