"""The checks behind `pgflowq doctor`. To add one, see `checks.py`."""
