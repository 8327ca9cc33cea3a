"""What is kept of each released schema version: checksums of its SQL, and a database in use."""

import gzip
import hashlib
import json
import re
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg

from pgflowq.db import migrator
from tests.schema.upgrades.schema import SQL, pg_dump

RELEASED = Path(__file__).with_name("released")

# A restored dump is always this old: what was delayed is due, and no result has expired.
_AGE = timedelta(hours=2)

# A released migration may be reworded so that it runs where it could not, but only if it leaves
# the very same schema. The dumps, which the former wording made, hold it to that. Each entry has
# the released checksum, and that of the one wording which may stand in for it.
_REWORDED = {
    # 0007 keeps its notes in an ordinary table, since a temporary one needs the TEMP privilege.
    "9bf5c22f718a27c620c3252282e787c29ff3646ee8c2d8d7ca4bc56ead77a5b6": (
        "9c67a389fd0799d64ce469228b56f68227c387c249362dd20f38509518485468"
    ),
}


def released_versions():
    return sorted(int(directory.name) for directory in RELEASED.glob("[0-9]*"))


def directory_of(version):
    return RELEASED / f"{version:04}"


def manifest_of(version):
    return json.loads((directory_of(version) / "manifest.json").read_text())


def checksums():
    directory = migrator.SCHEMA_DIRECTORY
    functions = sorted(directory.glob("functions/**/*.sql"), key=lambda path: path.name)
    return {
        "migrations": {
            path.name: _checksum([path]) for path in sorted(directory.glob("migrations/*.sql"))
        },
        "functions": _checksum([*functions, directory / "policy.sql"]),
    }


def breaches(released):
    """How the code's SQL differs from what databases that are at a released version have."""
    current = checksums()
    found = [
        f"{name} is released, so databases will never see an edit to it. Add a migration."
        for name, checksum in released["migrations"].items()
        if current["migrations"].get(name) not in (checksum, _REWORDED.get(checksum, checksum))
    ]
    has_new_migration = max(current["migrations"]) > max(released["migrations"])
    if current["functions"] != released["functions"] and not has_new_migration:
        found.append(
            "Functions have changed, and only a migration replaces them. Add one, even if empty."
        )
    return found


def save(url, work):
    """Keep the database at `url` as that of the code's version. `work` names what is in it."""
    # PGMQ's own functions are left out. Whoever restores the dump installs them.
    dump = pg_dump(url, "--inserts", "--schema=pgflowq*")
    dump += pg_dump(url, "--inserts", "--table=pgmq.q_*", "--table=pgmq.a_*", "--no-privileges")
    dump += pg_dump(url, "--inserts", "--table=pgmq.meta", "--data-only")
    # Tracebacks name files, and Celery's results are dumped in hexadecimal.
    for place in str(Path(psycopg.__file__).parents[1]), str(Path(__file__).parents[3]):
        dump = dump.replace(place, ".").replace(place.encode().hex(), b".".hex())
    host = socket.gethostname()
    dump = dump.replace(f"'{host}'", "'host'").replace(f'@{host}"', '@host"')
    manifest = {**checksums(), "dumped_at": datetime.now(UTC).isoformat(), "work": work}
    directory = directory_of(migrator.code_version())
    directory.mkdir(parents=True)
    (directory / "dump.sql.gz").write_bytes(gzip.compress(dump.encode(), mtime=0))
    (directory / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


def restore(version, url):
    """Load a version's dump into an empty database, and return the names of its work."""
    manifest = manifest_of(version)
    shift = datetime.now(UTC) - datetime.fromisoformat(manifest["dumped_at"]) - _AGE
    with psycopg.connect(url) as connection:
        connection.execute(
            migrator.SQL["install_pgmq"].format(packaged_pgmq=migrator.packaged_pgmq())
        )
        connection.execute(gzip.decompress((directory_of(version) / "dump.sql.gz").read_bytes()))
        for (statement,) in connection.execute(SQL["clocks"]).fetchall():
            connection.execute(statement, {"shift": shift})
    return manifest["work"]


def _checksum(paths):
    """Comments on lines of their own and the layout of the text may change freely."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    words = re.sub(r"(?m)^\s*--.*$", "", text).split()
    return hashlib.sha256(" ".join(words).encode()).hexdigest()
