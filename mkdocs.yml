site_name: pgflowq
site_description: Background tasks and DAG workflows for Python, with PostgreSQL as the only server.
strict: true
hooks: [scripts/mkdocs_hooks.py]

theme:
  name: material
  # The theme would otherwise load its fonts from Google.
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/quickstart.md
      - tutorial/flows.md
  - How-to guides:
      - Building:
          - how-to/move-a-celery-app.md
          - how-to/run-django-tasks.md
          - how-to/enqueue-in-your-transaction.md
          - how-to/retry-a-failing-step.md
          - how-to/write-an-idempotent-step.md
          - how-to/fan-out-over-a-list.md
          - how-to/skip-a-step.md
          - how-to/undo-a-failed-run.md
          - how-to/run-a-subflow.md
          - how-to/wait-for-an-approval.md
          - how-to/write-an-agent-loop.md
          - how-to/limit-calls.md
          - how-to/order-and-debounce.md
          - how-to/send-webhooks.md
          - how-to/delay-or-expire-a-run.md
          - how-to/route-to-queues.md
          - how-to/set-up-worker-processes.md
          - how-to/pass-python-values.md
          - how-to/run-on-a-schedule.md
          - how-to/run-part-of-a-flow.md
          - how-to/use-environments.md
          - how-to/test-your-flows.md
      - Running:
          - how-to/deploy.md
          - how-to/deploy-new-code.md
          - how-to/pin-a-release.md
          - how-to/upgrade.md
          - how-to/connect-to-postgresql.md
          - how-to/grant-access.md
          - how-to/move-or-replicate-the-database.md
          - how-to/find-and-retry-many-runs.md
          - how-to/find-what-is-stuck.md
          - how-to/manage-queues.md
          - how-to/delete-old-runs.md
          - how-to/monitor.md
          - how-to/report-errors-to-sentry.md
          - how-to/log-with-a-request-id.md
          - how-to/use-the-dashboard.md
  - Reference:
      - reference/python.md
      - reference/step-options.md
      - reference/keys.md
      - reference/checkpoints.md
      - reference/hooks.md
      - reference/cli.md
      - reference/settings.md
      - reference/celery.md
      - reference/sql.md
      - glossary.md
  - Explanation:
      - explanation/guarantees.md
      - explanation/performance.md
      - explanation/database-cost.md
      - explanation/comparison.md
      - explanation/pgmq.md
      - explanation/architecture.md
  - contributing.md
