"""What this package raises."""

import click

from rankwatch import RankwatchError


class BadInput(RankwatchError, ValueError, click.ClickException):
    """A file or a flag cannot be used. The message names it and the cause; a command prints that and exits 2."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        click.ClickException.__init__(self, message)
