"""People copy the examples, and a task's `ctx` type-checks with `delay()` only in first place."""

import re

from tests.docs.pages import PAGES, ROOT, name_of


def test_no_example_has_a_parameter_before_its_context():
    files = [*PAGES, *ROOT.glob("examples/**/*.py"), ROOT / "pgflowq/local/demo.py"]
    late = [name_of(file) for file in files if re.search(r",\s*\w+: Context\b", file.read_text())]
    assert late == []
