from django.apps import AppConfig


class SchedulesConfig(AppConfig):
    name = "pooldeck_server.automation.schedules"

    def ready(self) -> None:
        from pooldeck_server.automation.schedules import events
        from pooldeck_server.tracking.registry.actions import alias_moved
        from pooldeck_server.tracking.runs.signals import runs_ended

        runs_ended.connect(lambda runs, now, **_: events.handle_ends(runs, now), weak=False)
        alias_moved.connect(lambda move, run_id, **_: events.handle_move(move, run_id), weak=False)
