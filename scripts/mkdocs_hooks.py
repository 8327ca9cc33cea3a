"""Adapts the manual's pages, which are written for the repository, to the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.pages import Page

_RELATIVE_LINK = re.compile(r"\[([^\]]+)\]\((\.\./[^)#]+)[^)]*\)")


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, **_: object) -> str:
    """The site holds only docs/, so a link to another of the repository's files becomes a path."""
    docs = Path(config.docs_dir).resolve()

    def replace(link: re.Match[str]) -> str:
        target = (docs / page.file.src_uri).parent.joinpath(link[2]).resolve()
        if target.is_relative_to(docs):
            return link[0]
        path = str(target.relative_to(docs.parent))
        return f"`{path}`" if link[1].strip("`") == path else f"{link[1]} (`{path}`)"

    return _RELATIVE_LINK.sub(replace, markdown)
