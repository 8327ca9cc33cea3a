"""What an app's code declares: flows, steps, options and workflows. No database here."""
