"""Where a scene is: a path, or the address of a file on a server."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

SCHEMES = ("http", "https", "s3", "gs", "az")
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    """A URL. As text it leaves out the user, the password and the query, which may be credentials."""

    url: str = field(repr=False)

    def __str__(self) -> str:
        scheme, _, rest = self.url.partition("://")
        # A password may hold a raw "/", "?" or "#", so drop all up to the last "@" that could end one.
        has_user = "@" in rest.partition("/")[0] or re.match(r"[^/]*:(?!\d*(/|$)).*@", rest)
        return f"{scheme}://{re.split('[?#]', rest.rpartition('@')[2] if has_user else rest)[0]}"

    def __repr__(self) -> str:
        return f"Address({str(self)!r})"

    @property
    def name(self) -> str:
        """The last part of its path."""
        return unquote(urlsplit(str(self)).path.rpartition("/")[2])


Location = Path | Address
AnyLocation = str | os.PathLike[str] | Address


def as_location(where: AnyLocation) -> Location:
    """Return a text that starts with a scheme as an `Address`, and any other as a `Path`."""
    if isinstance(where, Address):
        return where
    if not (isinstance(where, str) and (match := _URL.match(where))):
        return Path(where)
    if match[1].lower() not in SCHEMES:
        raise ValueError(f"cannot open {Address(where)}: an address starts with {'://, '.join(SCHEMES)}://")
    return Address(match[1].lower() + where[match.end(1) :])
