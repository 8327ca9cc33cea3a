"""Workflows in the database: declaring, pausing, running and backfilling them."""
