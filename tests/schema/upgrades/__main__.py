"""Writes docs/reference/schema.sql and, for a release, the record that later ones must match."""

import argparse
import io
import shutil
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from pgflowq.db import migrator
from pgflowq.db.cluster import temporary_cluster
from pgflowq.db.database import Database
from tests.schema.upgrades import releases
from tests.schema.upgrades.dumped_work import leave_celery_tasks, leave_runs
from tests.schema.upgrades.schema import READABLE_SCHEMA, readable_schema

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--release", action="store_true", help="keep checksums and a dump too")
parser.add_argument("--amend", action="store_true", help="replace the newest, unpublished record")
options = parser.parse_args()

version, recorded = migrator.code_version(), releases.released_versions()
if options.release and version in recorded and not options.amend:
    parser.error(f"version {version} is recorded. Add a migration or, if nobody has it, --amend.")

with temporary_cluster(loopback=True) as cluster, tempfile.TemporaryDirectory() as directory:
    url = cluster.url()
    Database(url).migrate()
    READABLE_SCHEMA.write_text(readable_schema(url), encoding="utf-8")
    print(f"Wrote {READABLE_SCHEMA}")
    if options.release:
        with redirect_stdout(io.StringIO()):  # The workers' logs.
            work = {"runs": leave_runs(url), "celery": leave_celery_tasks(url, Path(directory))}
        if options.amend and recorded:
            shutil.rmtree(releases.directory_of(recorded[-1]))
        releases.save(url, work)
        print(f"Wrote {releases.directory_of(version)}")
