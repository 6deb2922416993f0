"""Sends requests to object stores through obstore, and turns its errors into the system's."""

import datetime
import errno
import functools
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from estimators.errors import ConfigError

T = TypeVar("T")
R = TypeVar("R")

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
_REQUESTS_IN_FLIGHT = 8
# obstore waits and retries by itself, but not after an answer that breaks off. Hence the attempts.
_ATTEMPTS = 4
_RETRIES: Any = {
    "max_retries": 30,
    "retry_timeout": datetime.timedelta(seconds=15),
    "backoff": {"max_backoff": datetime.timedelta(seconds=3)},
}
# What marks a mistake in the settings among obstore's errors, and what to say of it.
_MISTAKES = {
    "source: BadScheme": (
        "the endpoint's URL does not begin with https://. To allow http://, set "
        "AWS_ALLOW_HTTP=true, or its like for another store"
    ),
    "<Code>NoSuchBucket</Code>": (
        "the bucket does not exist (NoSuchBucket). Correct its name, or create it"
    ),
}


class RemoteError(OSError):
    """An object store refused a request, or could not be reached. The file may well be sound."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


class ChangedError(RemoteError):
    """An object is no longer the version that a request was meant for."""


def request(root: str, key: str, send: Callable[[Any], T], *, writes: bool = False) -> T:
    """Returns `send` of the client for a bucket. It must be safe to call `send` again.

    If it `writes`, then "not found" is a failure like any other. That is the answer when an upload
    in parts is completed twice, because the first answer was lost.
    """
    _check_not_forked(root)
    url = f"{root}/{key}"
    settings = frozenset((k, os.environ[k]) for k in os.environ if k.startswith(_SETTINGS))
    client = _client(root, settings)
    from obstore import exceptions

    for _ in range(_ATTEMPTS):
        try:
            return send(client)
        except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
            raise ChangedError(errno.ESTALE, "it was changed while it was in use", url) from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            problem = f"the store refuses these credentials ({_summary(error)})"
            raise RemoteError(errno.EACCES, problem, url) from None
        except (exceptions.BaseError, FileNotFoundError) as error:
            if mistake := next((own for sign, own in _MISTAKES.items() if sign in str(error)), ""):
                raise RemoteError(errno.EINVAL, mistake, url) from None
            if isinstance(error, FileNotFoundError) and not writes:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
            problem = f"the request to the store failed ({_summary(error)})"
    raise RemoteError(errno.EIO, problem, url)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps a function that spends its time waiting for a store. It stops at the first error."""
    with ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, "estimators-files") as pool:
        return list(pool.map(function, items))


def _check_not_forked(root: str) -> None:
    """A fork shares obstore's event loop with its parent, and using it can hang or crash both."""
    if _first_process() != os.getpid():
        raise ConfigError(
            f"Cannot open {root}: this process was forked from one that had already used an object "
            "store. Start workers with `multiprocessing.get_context('spawn')`."
        )


@functools.cache
def _first_process() -> int:
    return os.getpid()


@functools.lru_cache(maxsize=32)
def _client(root: str, settings: frozenset[tuple[str, str]]) -> Any:
    """obstore reads the settings from the environment. A change in them needs a new client."""
    try:
        from obstore import exceptions, store
    except ImportError:
        raise ConfigError(
            f"{root} is in an object store, which needs an extra: "
            "pip install 'jax-estimators[cloud]'"
        ) from None
    try:
        return store.from_url(root, retry_config=_RETRIES)
    except (exceptions.BaseError, ValueError) as error:
        raise ConfigError(
            f"Cannot open {root}: {_summary(error)}. Check the store's environment variables."
        ) from None


def _summary(error: Exception) -> str:
    """Returns an error's message without the dump that follows it, or the XML in it."""
    message = str(error).partition("\n\nDebug source")[0]
    found = re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)</Message>", message, re.DOTALL)
    return f"{found[1]}: {found[2]}" if found else " ".join(message.split())
