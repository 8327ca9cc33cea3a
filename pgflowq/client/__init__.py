"""Registers flows, starts runs, and reads and waits for them."""
