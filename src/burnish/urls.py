"""URLs without their secrets. No name tells which query value is one, so all of them count."""

import re
from urllib.parse import unquote, unquote_plus

HIDDEN = "***"
_AFTER_SCHEME = re.compile(r"""(?<=://)[^\s"']+""")


def public_url(url: str) -> str:
    """With `***` for the user and password, and for every query value."""
    address, mark, query = url.partition("?")
    address = re.sub(r"^([^/]*//)?[^/]*@", rf"\1{HIDDEN}@", address)
    return address + mark + "&".join(re.sub(r"^([^=]*=)?+.+", rf"\1{HIDDEN}", item) for item in query.split("&"))


def with_public_urls(text: str) -> str:
    return _AFTER_SCHEME.sub(lambda match: public_url(match[0]), text)


def secrets_of(url: str) -> set[str]:
    """What `public_url` hides, as it is written and as a server reads it."""
    address, _, query = url.partition("?")
    user = re.match(r"[^/]*//([^/]*)@", address)
    values = [*(user[1].split(":", 1) if user else ()), *(item.split("=", 1)[-1] for item in query.split("&"))]
    return {read(value) for value in values if value for read in (str, unquote, unquote_plus)}
