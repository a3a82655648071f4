"""Reading hf_xet's errors. They are plain ConnectionErrors and RuntimeErrors, with only a text."""

import errno
import os
import re
from contextlib import suppress

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from moeconv.stores.hub.timeouts import time_limit

_LOCAL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EMFILE, errno.ENFILE)


def status(error: BaseException) -> int | None:
    """The HTTP status that ended a transfer."""
    found = re.search(r"HTTP status (?:client|server) error \(([0-9]{3})", str(error))
    return int(found[1]) if found else None


def local_failure(error: BaseException) -> OSError | None:
    """The error of this machine, such as a full disk, that ended a transfer."""
    number = next((n for n in _LOCAL if f"(os error {n})" in str(error)), None)
    return OSError(number, os.strerror(number)) if number else None


def denial(error: BaseException) -> HfHubHTTPError | None:
    """The Hub's answer, if it denied a Xet token. hf_xet drops its reason, so ask once more."""
    endpoint = re.escape(constants.ENDPOINT) + r"/api/models/\S+/xet-(?:read|write)-token/\S+"
    if status(error) in (401, 403) and (url := re.search(endpoint, str(error))):
        with suppress(Exception), time_limit():  # the status alone is then reported
            try:
                hf_raise_for_status(get_session().get(url[0], headers=build_hf_headers()))
            except HfHubHTTPError as reply:
                return reply if reply.response.status_code == status(error) else None
    return None
