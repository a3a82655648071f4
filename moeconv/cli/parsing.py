"""Click's parsing, with usage errors that name what the user typed."""

import re
from itertools import pairwise

import click
from click import Context, NoSuchOption, UsageError


class _Command(click.Command):
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        try:  # Click would take the = of -o=FOLDER for the folder's first letter
            return super().parse_args(ctx, [re.sub("^-o=", "--output=", word) for word in args])
        except UsageError as error:
            if any(flag == "--launch" and " " not in value for flag, value in pairwise(args)):
                raise UsageError("Put the whole command after --launch in quotes", ctx) from None
            if isinstance(error, NoSuchOption) and error.option_name not in args:
                # Click reads an unknown -word as letters, and names only the first.
                words = (word.partition("=")[0] for word in args)
                typed = (word for word in words if word.startswith(error.option_name))
                known = {name for parameter in self.params for name in parameter.opts}
                word = next((word for word in typed if word not in known), error.option_name)
                raise NoSuchOption(word, possibilities=error.possibilities, ctx=ctx) from None
            error.ctx = ctx
            raise


class Commands(click.Group):
    command_class = _Command

    def list_commands(self, ctx: Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, [*args])  # Click empties the list that it is given
        except NoSuchOption:
            if command := next((word for word in args if word in self.commands), None):
                raise UsageError(f"Put {args[0]} after `{command}`", ctx) from None
            raise
