"""The web dashboard. It needs the `dashboard` extra, and reads only the database, not your code.

`app.py` maps each address to a function in `pages/`, which reads rows and renders the template of
the same name in `templates/`. To add a column to the page of runs, start at `pages/runs.py` and
`templates/runs.html`.
"""

from pgflowq.dashboard.app import create_app

__all__ = ["create_app"]
