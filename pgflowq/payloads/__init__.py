"""Python values to JSON and back, the limits on their size, and JSON files."""
