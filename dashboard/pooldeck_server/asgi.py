import os

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "pooldeck_server.settings")
django.setup()

from pooldeck_server.serving.stack import build_application  # noqa: E402

application = build_application()
