"""Whether the results can be saved, found out before they are measured."""

from __future__ import annotations

import os
from pathlib import Path


def why_unwritable(*paths: Path | None) -> str | None:
    """It leaves each file as it was."""
    for path in filter(None, paths):
        try:
            is_new = not path.exists()
            if not path.is_fifo():  # Closing a pipe would end its reader.
                path.open("a").close()
            if is_new:
                os.remove(os.path.realpath(path))
        except OSError as error:
            remedy = "name a file that you may write, in a folder that exists"
            return f"{path} cannot be written ({error.strerror}): {remedy}"
    return None
