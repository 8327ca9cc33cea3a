"""A group of commands that has a default command."""

from __future__ import annotations

import click


class ListingGroup(click.Group):
    """Runs its first command by default, so that `queues --json` is `queues list --json`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        omitted = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        if omitted and not ctx.resilient_parsing:
            args = [next(iter(self.commands)), *args]
        return super().parse_args(ctx, args)
