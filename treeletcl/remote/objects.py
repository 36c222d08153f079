"""Reading byte ranges of one file on a server, through obstore."""

import base64
import functools
import importlib
import os
import re
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from datetime import timedelta
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

from treeletcl.errors import SceneFileError
from treeletcl.files.addresses import Address

_THREADS, _RANGES_A_CALL = 12, 10
"""obstore keeps ten ranges of a call in flight, so at most 120 are."""
_MOST_CLIENTS = 16
_RETRY: Any = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2},
}
_CREDENTIALS = {
    "s3": r"AWS_(ACCESS_KEY_ID|WEB_IDENTITY_TOKEN_FILE|CONTAINER_CREDENTIALS_.*|SKIP_SIGNATURE)",
    "gs": r"GOOGLE_(APPLICATION_CREDENTIALS|SERVICE_ACCOUNT.*|SKIP_SIGNATURE)",
    "az": r"AZURE_(STORAGE_)?(.*_KEY|.*TOKEN.*|CLIENT_SECRET|USE_AZURE_CLI|USE_EMULATOR|SKIP_SIGNATURE)",
}
"""With none of these variables set, requests are anonymous. Otherwise obstore would ask the cloud's metadata
service for credentials, an address that the user never gave."""
_CAUSES = {
    r"RangeNotSupported|range request not supported|NotPartial|non-partial": (
        "the server does not serve byte ranges; serve it with one that does, or download it"
    ),
    r"BareRedirect|incorrectly configured region": "the bucket is in another region; set AWS_REGION",
    r"MissingAccount|Account must be specified": "no account is named; set AZURE_STORAGE_ACCOUNT_NAME",
    r"certificate": "the server's certificate is not trusted",
    r"dns error|failed to lookup": "the host's name is unknown",
    r"ConnectionRefused|connection refused": "the connection was refused",
    r"TimedOut|timed out": "the server does not answer in time",
    r"Incomplete|UnexpectedEof|ConnectionReset|connection closed|body error": "the connection keeps dropping",
}
_Result = TypeVar("_Result")


class Version(NamedTuple):
    """Changes whenever the file on the server does."""

    size: int
    tag: str | None
    modified: object


class RemoteFile:
    """Any thread may read. Errors are `SceneFileError`s in our own words, since obstore's quote the URL."""

    def __init__(self, address: Address) -> None:
        self.address = address
        try:
            importlib.import_module("obstore")
        except ImportError:
            raise SceneFileError(
                f"{address} needs the remote extra: pip install 'treeletcl[remote]'"
            ) from None
        base, self._key = self._explaining(lambda: _split(address.url))
        self._client = functools.partial(_client, base, (os.getpid(), *os.environ.items()))
        self.fetched_bytes, self.closed = 0, False

    def start(self, count: int) -> tuple[bytes, Version]:
        """Return the first `count` bytes, or as many as there are, and the file's version."""

        def get() -> tuple[bytes, Version]:
            answer = self._client().store.get(self._key, options={"range": (0, count)})
            version = Version(answer.meta["size"], answer.meta["e_tag"], answer.meta["last_modified"])
            return bytes(answer.bytes()), version

        data, version = self._explaining(get)
        self.fetched_bytes += len(data)
        return data, version

    def read(self, starts: list[int], ends: list[int]) -> bytes:
        """Fetch some ranges at once, and return them one after another. Those past the end come short."""

        def get(first: int) -> Any:
            part = slice(first, first + _RANGES_A_CALL)
            if self.closed:
                raise CancelledError
            return self._client().store.get_ranges(
                self._key, starts=starts[part], ends=ends[part], coalesce=0
            )

        calls = range(0, len(starts), _RANGES_A_CALL)
        data = self._explaining(
            lambda: b"".join(part for parts in self._client().threads.map(get, calls) for part in parts)
        )
        self.fetched_bytes += len(data)
        return data

    def close(self) -> None:
        """Drop the requests that have not begun."""
        self.closed = True

    def _explaining(self, call: Callable[[], _Result]) -> _Result:
        try:
            return call()
        except Exception as error:
            cause = _cause(error)
        # Raised out here, the new error has no reference to the old one.
        raise SceneFileError(f"{self.address} cannot be read: {cause}")


def _split(url: str) -> tuple[str, str]:
    """Return a URL's server or bucket, and the file's key there. One with a query or escapes stays whole."""
    if not url.startswith("http"):
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        return f"{scheme}://{bucket}", key
    match = re.fullmatch(r"(https?://[^/?#]+)((?:/\w[\w.-]*)+)", url, re.ASCII)
    return (match[1], match[2][1:]) if match else (url, "")


class _Client(NamedTuple):
    store: Any
    threads: ThreadPoolExecutor


@functools.lru_cache(maxsize=_MOST_CLIENTS)
def _client(base: str, process_and_environment: object) -> _Client:
    """The files of one server share connections and threads, so that a world can have thousands of them."""
    return _Client(_connect(base), ThreadPoolExecutor(_THREADS, "treeletcl-remote"))


def _connect(url: str) -> Any:
    """Return obstore's store for the first part of `_split`."""
    stores: Any = importlib.import_module("obstore.store")
    scheme = url.partition("://")[0]
    if scheme.startswith("http"):
        parts, options = urlsplit(url), dict[str, Any](allow_http=scheme == "http")
        user, _, host = parts.netloc.rpartition("@")
        if user:
            login = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
            options["default_headers"] = {"Authorization": f"Basic {login}"}
        url = parts._replace(netloc=host).geturl()
        return stores.HTTPStore(url, client_options=options, retry_config=_RETRY)
    has_credentials = any(re.fullmatch(_CREDENTIALS[scheme], name) for name in os.environ) or (
        scheme == "gs" and (Path.home() / ".config/gcloud/application_default_credentials.json").is_file()
    )
    endpoints = (value for name, value in os.environ.items() if re.match(r"(AWS|AZURE)_.*ENDPOINT", name))
    return stores.from_url(
        url,
        config={} if has_credentials else {"skip_signature": True},
        client_options={"allow_http": True} if any(urlsplit(e).scheme == "http" for e in endpoints) else None,
        retry_config=_RETRY,
    )


def _cause(error: Exception) -> str:
    text = str(error)
    if match := re.search(r"status(?: code)?:? ([45]\d\d)", text):
        status = int(match[1])
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        advice = "; check the credentials" if status in (401, 403) else ", also to retries" * (status >= 500)
        return f"the server answers {status} {phrase}{advice}"
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, text, re.IGNORECASE):
            return cause
    return f"the request failed with {type(error).__name__}; check the address and the environment's settings"
