"""A client's errors as moeconv's own. Theirs quote URLs and answers, which may hold secrets."""

import os
import re

from obstore import exceptions

from moeconv.errors import MoeconvError, Refusal, Unavailable

# With those that should name a key's file, and are often given the key itself.
_SECRET = re.compile(
    r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS|CONNECTION|CREDENTIALS)|(GOOGLE_)?SERVICE_ACCOUNT"
)
_DENIED = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_CAUSES = {
    "InvalidAccessKeyId": "the access key is unknown there",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "AuthenticationFailed": "the key or the token is wrong",
    "ExpiredToken": "the credentials have expired",
    "InvalidToken": "the session token is wrong",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
    "AuthorizationHeaderMalformed": "the region is wrong",
    "AccessDenied": "the credentials lack that permission",
    "AuthorizationFailure": "the credentials are wrong, or this network is not let in",
    "AuthorizationPermissionMismatch": "the credentials lack that permission",
}


class Absent(Refusal):
    """There is no such object."""


class Conflict(Refusal):
    """An object is not at the version that a request named."""


def is_panic(error: BaseException) -> bool:
    """obstore's, when it cannot build a request. Its class is no `Exception`, nor importable."""
    return type(error).__name__ == "PanicException"


def is_unanswered(error: Exception) -> bool:
    """The request may have reached the server. Only obstore's debug text says so."""
    return bool(re.search(r"kind: (Interrupted|Timeout)\b", str(error)))


def failure(error: BaseException, action: str, url: str, settings: str) -> MoeconvError:
    # obstore has no field for the server's status and code, and no class for a listing's errors.
    text = str(error).partition("\n\nDebug source")[0]
    status = "".join(re.findall(r"status code: (\d{3})", text)[:1])
    code = "".join(re.findall(r"<Code>(\w{1,60})</Code>", text)[:1])
    check = f"Check {settings}."
    if is_panic(error) and re.search("InvalidUri|InvalidHeaderValue", text):
        why = "the endpoint lacks http:// or https://, or a setting holds a space or a line break"
        return Unavailable(f"Cannot {action} {url}: {why}.", check, code="bucket_access")
    if code in _NO_BUCKET:
        cause = f"The bucket of {url} does not exist."
        return Refusal(cause, f"Create it, or check its name and {settings}.", code="not_found")
    if isinstance(error, FileNotFoundError):
        return Absent(f"{url} does not exist.", code="not_found")
    if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
        return Conflict(f"{url} was changed by someone else.", code="output_locked")
    if isinstance(error, _DENIED) or status in ("401", "403") or code in _CAUSES:
        why = _CAUSES.get(code, "the credentials are wrong, or lack that permission")
        answer = f"{status or 403} {code}".rstrip()
        return Unavailable(f"Cannot {action} {url}: {why} ({answer}).", check, code="bucket_access")
    why = f"the server answers {status} {code}".rstrip() if status else _without_secrets(text)
    remedy = f"Run the same command again. If it stays so, check the network, and {settings}."
    return Unavailable(f"Cannot {action} {url}: {why}.", remedy, code="bucket_unavailable")


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET.match(name) and len(value) > 3:
            text = text.replace(value, f"${name}")
    text = re.split("[<{]", text)[0]  # an answer's XML, or a key's JSON
    text = re.sub(r"(https?://)(?:[^\s/]*@)?([^\s/?]*)\S*|\?\S+", r"\1\2", text)
    return " ".join(text.split())[:300].rstrip(".")
