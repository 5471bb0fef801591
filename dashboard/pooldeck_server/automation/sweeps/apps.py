from django.apps import AppConfig


class SweepsConfig(AppConfig):
    name = "pooldeck_server.automation.sweeps"

    def ready(self) -> None:
        from pooldeck_server.automation.sweeps import controller
        from pooldeck_server.tracking.runs import signals

        signals.runs_ended.connect(lambda runs, **_: controller.wake({run.parent_id for run in runs}), weak=False)
        signals.tasks_stopping.connect(
            lambda tasks, **_: controller.wake(set(tasks.values_list("run", flat=True))), weak=False
        )
