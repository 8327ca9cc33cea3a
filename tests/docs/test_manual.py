"""The manual names all that exists, and nothing that does not."""

import re
import shlex

import click
import pytest

import pgflowq
from pgflowq.cli import main
from pgflowq.client.starting import StartOptions
from pgflowq.definitions.options import MapOptions
from tests.docs.pages import PAGES, ROOT, blocks, name_of, prose

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def commands(group=main, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def flags(command):
    options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    return {flag for option in options for flag in [*option.opts, *option.secondary_opts]}


def quoted(page):
    return re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


@every_page
def test_links_resolve(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    listed = {index.parent / link for link in links(index)}
    assert set(PAGES) - listed == {ROOT / "README.md", index}


@every_page
def test_the_commands_that_are_shown_exist(page):
    known = dict(commands())
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    typed = re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    for line in [*typed, *quoted(page)]:
        if target := re.match(r"make ([\w-]+)", line):
            assert target[1] in targets, line
        if shown := re.match(r"(?:\w+=\S+ )*(?:\S*/)?pgflowq ([a-z].*)", line):
            words = shlex.split(shown[1].removesuffix("\\"), comments=True)
            path = tuple(words[:2]) if tuple(words[:2]) in known else tuple(words[:1])
            assert path in known, line
            if isinstance(known[path], click.Group) and words[len(path) :]:
                assert words[len(path)].startswith("-"), line
            allowed = flags(known[("worker",) if path == ("dev",) else path]) | {"--help"}
            used = {word.partition("=")[0] for word in words if re.match(r"--?[A-Za-z]", word)}
            assert used <= allowed, line


def test_every_command_and_option_is_in_the_reference():
    """An option stands in a section that names its command, or at the top if it is shared."""
    shared, *sections = prose(ROOT / "docs/reference/cli.md").split("\n## ")
    missing = []
    for path, command in commands():
        name = " ".join(path)
        own = [section for section in sections if re.search(f"`{name}[ `]", section)]
        described = set(re.findall(r"--?[A-Za-z][\w-]*", "".join([shared, *own])))
        missing += [f"{name} {flag}" for flag in flags(command) - described] if own else [name]
    assert not missing


def test_every_public_name_and_option_is_in_the_references():
    def words(name):
        return set(re.findall(r"\w+", " ".join(quoted(ROOT / "docs" / name))))

    classes = [pgflowq.App, pgflowq.Flow, pgflowq.Task, pgflowq.Run, pgflowq.Workflow]
    members = {name for each in classes for name in vars(each) if not name.startswith("_")}
    assert {*pgflowq.__all__, *members, *StartOptions.__annotations__} - words(
        "reference/python.md"
    ) == set()
    assert set(MapOptions.__annotations__) - words("reference/step-options.md") == set()
