from django.apps import AppConfig


class EntryConfig(AppConfig):
    name = "pooldeck_server.compute.entry"

    def ready(self) -> None:
        from pooldeck_server.compute.entry import stacks
        from pooldeck_server.tracking.runs import signals

        signals.gpus_went_idle.connect(lambda job, now, **_: stacks.handle_idle(job, now), weak=False)
