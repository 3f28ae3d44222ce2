"""Masking credentials in the job's text, before it is stored or sent."""

from __future__ import annotations

import os
import re

MASK = "REDACTED"
"""A plain word, so that source code which holds it still parses."""

_SHORTEST = 6
"""A shorter value would match ordinary words and numbers."""
_WORDS = r"TOKEN|SECRET|PASSWORD|PASSWD|PASS|PASSPHRASE|KEY|CREDENTIALS?|AUTH|COOKIE|SIGNATURE|DSN|WEBHOOK"
_NAME = re.compile(rf"({_WORDS}|_PWD|_PAT)(_|\d*$)", re.IGNORECASE)
_USER = re.compile(r"(?<=://)(?:[^\s/'\"{}]{1,512}|[\w.%-]{0,128}:(?!\d+/)[^\s'\"{}]{1,512})(?=@)")
_PARAMETER = re.compile(rf"([?&][\w.-]{{0,32}}?(?:{_WORDS}|sig|pwd|jwt)=)[^\s&;'\"{{}}\\]+", re.IGNORECASE)


def mask(text: str) -> str:
    """Without the values of this process's secret-looking variables, and without credentials in URLs."""
    values = (value.strip() for name, value in [*os.environ.items()] if _NAME.search(name))
    # Each line by itself: a key of several lines may be shown in part, and source code must keep its line numbers.
    for secret in sorted({line.strip() for value in values for line in value.splitlines()}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, MASK)
    return _PARAMETER.sub(rf"\1{MASK}", _USER.sub(MASK, text))
