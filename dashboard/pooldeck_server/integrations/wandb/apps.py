from django.apps import AppConfig


class WandbConfig(AppConfig):
    name = "pooldeck_server.integrations.wandb"
