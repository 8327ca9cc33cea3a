"""The periodic jobs that every worker does besides running tasks."""
