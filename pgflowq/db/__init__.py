"""Connections to PostgreSQL, the caller's transaction, migrations and the local cluster."""
