"""Workflows in the database: declaring, pausing, running and backfilling them.

`declaring` stores those of an app's code, and `saving` those that are made at run time. `planning`
works out the run that one would start, and `stored` reads and controls them. Workers fire them, in
`worker.maintenance`.
"""
