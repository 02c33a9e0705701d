"""A user's mistake: a short message and exit status 2, never a traceback."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_REMEDIES = {
    errno.ENOSPC: "Free some space, then run the same command again.",
    errno.EDQUOT: "Free some space, then run the same command again.",
    errno.EFBIG: "Raise the limit on file size, then run the same command again.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EPERM: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose a folder that you can write to.",
    errno.ENOENT: "Check the path.",
    errno.ENAMETOOLONG: "Check the path.",
    errno.ENOTDIR: "Part of that path is a file; choose another.",
    errno.EEXIST: "A file is in the way; choose another path.",
    errno.EISDIR: "Give a file, not a folder.",
}


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        if isinstance(error, UserError):
            message = str(error)
        elif error.errno in _REMEDIES:
            message = f"{error.filename or 'cannot write'}: {error.strerror}. {_REMEDIES[error.errno]}"
        else:
            raise
        sys.stderr.write(f"error: {message}\n")  # one write, so that ranks don't interleave
        raise SystemExit(2) from None
