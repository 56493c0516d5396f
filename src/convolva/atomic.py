"""Writing files so that a crash or a full disk leaves each either as it was or whole."""

import os
from collections.abc import Mapping
from pathlib import Path


def write_together(files: Mapping[Path, bytes], seal: Path | None = None) -> None:
    """Write them all beside their places, and only then move them there, in order.

    `seal`, the last of them, is absent while they are moved, so that nobody takes old and new files for one set.
    """
    drafts = {path: path.with_name(f".{path.name}.part") for path in files}
    try:
        for path, content in files.items():
            with drafts[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if seal:
            seal.unlink(missing_ok=True)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror}. What was saved before is whole.") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
