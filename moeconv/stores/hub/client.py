"""Calling huggingface_hub: what is retried, and what the user is told when it fails."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from huggingface_hub import HfApi, errors, get_token
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

from moeconv.errors import MoeconvError, Refusal, Unavailable
from moeconv.runtime.progress import warn
from moeconv.stores.hub import timeouts, xet
from moeconv.stores.paths import without_url_secrets

T = TypeVar("T")

LOG_IN = "Run `hf auth login`, or set HF_TOKEN."
WAITS = (1, 2, 4, 8)  # seconds, between the tries

_LONGEST_WAIT = 300  # the Hub's rate limits are counted over five minutes
_PASSING = (408, 429, 500, 502, 503, 504)
_NO_XET = "HF_HUB_DISABLE_XET=1"


class NoRepository(Refusal):
    pass


class NoRevision(Refusal):
    pass


class CardRejected(Refusal):
    pass


class BranchMoved(Unavailable):
    """A commit was turned down, because its parent is no longer the head."""


def is_repository_name(repo: str) -> bool:
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        return False
    return "/" in repo


def refuse_empty_variable(*names: str) -> None:
    """The client takes the first of these that is set, even if it is set to nothing."""
    name = next((name for name in names if name in os.environ), None)
    if name and not os.environ[name].strip():
        raise Refusal(f"{name} is empty.", "Give it a value, or unset it.", code="bad_option")


def connect(repo: str) -> HfApi:
    """The client, once the name and the token are fit to send."""
    refuse_empty_variable("HF_ENDPOINT")
    if not is_repository_name(repo):
        raise NoRepository(
            f"{repo[:200]!r} is no repository's name.", "Write it as owner/name.", code="bad_option"
        )
    if not re.fullmatch(r"[!-~]*", call(repo, get_token) or ""):
        raise Refusal(
            "The Hub token holds characters that no token has.", LOG_IN, code="hub_access"
        )
    return HfApi()


def call(repo: str, request: Callable[[], T], waits: Sequence[int] = WAITS) -> T:
    """Make a request that is safe to repeat. The client retries only some of its own."""
    tries, start = 0, time.monotonic()
    while True:
        tries += 1
        try:
            with timeouts.time_limit():
                return request()
        except Exception as error:
            if not _is_the_hubs(error):
                raise
            causes = list(_causes(error))
            replies = (cause for cause in causes if isinstance(cause, errors.HfHubHTTPError))
            reply = next(replies, None) or xet.denial(error)
            # Not chained: the client's errors can hold the request, and so the token.
            if lasting := _lasting_reply(repo, reply) if reply else _lasting_failure(repo, causes):
                raise lasting from None
            trouble = _trouble(repo, reply, causes)
            # Where the client has sat through its own retries, ours would make half an hour.
            silent = _timed_out(causes) and time.monotonic() - start > 5 * timeouts.SILENCE
            if silent or tries > len(waits):
                times = f", {tries} times" if tries > 1 else ""
                raise Unavailable(
                    f"{trouble}{times}.",
                    "Run the same command again later.",
                    code="hub_unavailable",
                ) from None
            wait = min(max(waits[tries - 1], _wait_asked(reply) if reply else 0), _LONGEST_WAIT)
            warn([f"{trouble}. Trying again in {wait} s."])
            time.sleep(wait)


def _is_the_hubs(error: Exception) -> bool:
    """Errors of the local disk, and moeconv's own, pass through."""
    if isinstance(error, UnicodeEncodeError):  # a file's name, which the locale cannot spell
        return False
    if isinstance(error, OSError):
        return error.errno is None or isinstance(error, ConnectionError | TimeoutError)
    # The client's HTTP library is httpx or httpx2, depending on its version.
    library = type(error).__module__.startswith(("httpx", "huggingface_hub", "hf_xet"))
    return library or isinstance(error, RuntimeError | ValueError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _timed_out(causes: list[BaseException]) -> bool:
    return any("Timeout" in type(cause).__name__ for cause in causes)


def _trouble(repo: str, reply: errors.HfHubHTTPError | None, causes: list[BaseException]) -> str:
    if reply:
        return f"The Hub answered {reply.response.status_code} for {repo}{_reason(reply)}"
    if status := xet.status(causes[0]):
        return f"The Hub answered {status} for {repo}, in a Xet transfer"
    return f"The Hub could not be reached for {repo} ({_said(causes[-1])})"


def _lasting_reply(repo: str, reply: errors.HfHubHTTPError) -> MoeconvError | None:
    status = reply.response.status_code
    if status in _PASSING:
        return None
    if isinstance(reply, errors.GatedRepoError):
        return Refusal(
            f"{repo} is gated ({status}).",
            f"Accept its terms on the Hub. {LOG_IN}",
            code="hub_access",
        )
    if isinstance(reply, errors.RevisionNotFoundError):
        return NoRevision(
            f"{repo} has no such branch, tag or commit (404).",
            "Check --revision.",
            code="not_found",
        )
    if isinstance(reply, errors.EntryNotFoundError):
        return Refusal(
            f"A file is missing from {repo} ({status}){_reason(reply)}.", code="not_found"
        )
    # To a user with no access, the Hub answers 401 whether a repository is private or absent.
    if status == 404 or (status == 401 and "authorization" not in reply.response.request.headers):
        return NoRepository(
            f"The Hub shows no repository {repo} ({status}).",
            f"Check the name. If it is private, a token that can read it is needed. {LOG_IN}",
            code="not_found",
        )
    if status == 401:
        return Refusal(
            f"The Hub does not accept the token for {repo} (401).", LOG_IN, code="hub_access"
        )
    if status == 403:
        return Refusal(
            f"The Hub denies access to {repo} (403){_reason(reply)}.",
            "Check the name, the token's rights and the account's storage.",
            code="hub_access",
        )
    if status in (409, 412):
        return BranchMoved(
            f"{repo} keeps changing ({status}).",
            "Run the same command again later.",
            code="hub_unavailable",
        )
    if status == 400 and reply.response.request.url.path.endswith("/validate-yaml"):
        return CardRejected(
            f"The Hub rejects the model card's metadata{_reason(reply)}.", code="bad_option"
        )
    cause = f"The Hub turned down a request for {repo} ({status}){_reason(reply)}."
    if status < 500:
        return Refusal(cause, code="hub_access")
    return Unavailable(cause, code="hub_unavailable")


def _lasting_failure(repo: str, causes: list[BaseException]) -> Exception | None:
    if local := xet.local_failure(causes[0]):
        return local
    if (status := xet.status(causes[0])) in (401, 403):
        return Refusal(
            f"The Hub's Xet storage denies access to {repo} ({status}).",
            "Check the token's rights and the account's storage. If a proxy blocks that storage, "
            f"set {_NO_XET}.",
            code="hub_access",
        )
    if status and status not in _PASSING:
        return Unavailable(
            f"A Xet transfer for {repo} failed: {_said(causes[0])}.",
            f"Try it with {_NO_XET}.",
            code="hub_unavailable",
        )
    if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes):
        return Unavailable(
            f"{repo} is on the Hub, and HF_HUB_OFFLINE is set.", "Unset it.", code="hub_unavailable"
        )
    # A gateway's error page, read as JSON, is as passing as its status.
    if isinstance(causes[-1], ValueError) and not isinstance(causes[-1], json.JSONDecodeError):
        return Unavailable(
            f"The Hub's client failed on {repo}: {_said(causes[-1])}.", code="hub_unavailable"
        )
    return None


def _wait_asked(reply: errors.HfHubHTTPError) -> int:
    headers = reply.response.headers
    if re.fullmatch(r"[0-9]{1,9}", after := headers.get("Retry-After", "")):
        return int(after)
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


def _reason(reply: errors.HfHubHTTPError) -> str:
    return f": {_said(reply.server_message)}" if reply.server_message else ""


def _said(message: object) -> str:
    """A server's or a library's words on one short line, without the token or a URL's signature."""
    text = str(message) or type(message).__name__
    if token := get_token():
        text = text.replace(token, "***")
    return " ".join(without_url_secrets(text).split())[:300].rstrip(".")
