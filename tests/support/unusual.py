"""A database in which every setting that could change a statement's meaning is changed.

`default_transaction_read_only` and the timeouts are not among them. Whoever sets those means them
for pgflowq too.
"""

SETTINGS = {
    "default_transaction_isolation": "serializable",
    "default_transaction_deferrable": "on",
    "datestyle": "German, DMY",
    "intervalstyle": "iso_8601",
    "timezone": "Pacific/Chatham",
    "search_path": "nowhere, public",
    "standard_conforming_strings": "off",
    "escape_string_warning": "off",
    "backslash_quote": "off",
    "bytea_output": "escape",
    "extra_float_digits": "-14",
    "client_min_messages": "log",
    "client_encoding": "LATIN1",
    "array_nulls": "off",
    "transform_null_equals": "on",
    "quote_all_identifiers": "on",
    "check_function_bodies": "off",
    "row_security": "off",
    "plan_cache_mode": "force_custom_plan",
}

PUBLISH_EVERYTHING = "create publication everything for all tables"


def make_unusual(connection, database):
    for name, value in SETTINGS.items():
        connection.execute(f"alter database {database} set {name} = '{value}'")


def use_default_settings(connection):
    """For a test's own connection, which only looks on."""
    defaults = "select set_config(name, boot_val, false) from pg_settings where lower(name) = %s"
    for name in SETTINGS.keys() - {"client_encoding"}:
        connection.execute(defaults, [name])
    connection.execute("set client_encoding = utf8")
