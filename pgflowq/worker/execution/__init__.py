"""One attempt at a task, inside a child."""
