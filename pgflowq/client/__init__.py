"""Registers flows, starts runs, and reads and waits for them.

Every start ends in `new_runs`: from Python through `starting`, and from the command line through
`named_flow`. Every reader of a run goes through `read_model`.
"""
