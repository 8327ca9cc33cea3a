"""One module for each page, with the actions that it offers.

A page's markup is the template of the same name in `../templates/`. `../app.py` lists the routes.
"""
