from django.apps import AppConfig


class MlflowConfig(AppConfig):
    name = "pooldeck_server.integrations.mlflow"
