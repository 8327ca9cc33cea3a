import json
import os

from psycopg.conninfo import conninfo_to_dict

from config.api import PACKAGE

_database = conninfo_to_dict(os.environ["SHOP_DATABASE"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        **{name.upper(): _database[name] for name in ("host", "port", "user")},
        "NAME": _database["dbname"],
        "PASSWORD": "s3cret ://@%+",
        "OPTIONS": {
            "server_side_binding": bool(os.environ.get("SHOP_NAIVE")),
            "assume_role": os.environ.get("SHOP_ROLE"),
        },
    },
    "lite": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
INSTALLED_APPS = ["shop", *(["django_tasks"] if PACKAGE == "django_tasks" else [])]
INSTALLED_APPS += os.environ.get("SHOP_APPS", "").split()
ROOT_URLCONF = "config.urls"
SECRET_KEY = "test"
TIME_ZONE = "Asia/Tokyo"
USE_TZ = not os.environ.get("SHOP_NAIVE")

_backend = {"BACKEND": "pgflowq.django.Backend"}
TASKS = {
    "default": _backend
    | {"QUEUES": ["default", "emails"], "OPTIONS": {"imports": ["elsewhere.listed"]}},
    "patient": _backend | {"OPTIONS": {"max_attempts": 2, "base_delay": 0}},
    "hasty": _backend | {"OPTIONS": {"timeout": 0.05}},
    "immediate": {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"},
} | json.loads(os.environ.get("SHOP_TASKS", "{}"))
