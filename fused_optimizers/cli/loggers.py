"""Make a `CSVLogger` hold each epoch once, however often its run is stopped."""

import csv
import os
from pathlib import Path
from typing import Any

import keras


def continue_files(callbacks: list[Any], epochs_done: int) -> None:
    for logger in callbacks:
        # A device such as /dev/stdout has nothing to keep.
        if isinstance(logger, keras.callbacks.CSVLogger):
            path = Path(logger.filename)
            if path.is_file() or (path.parent.is_dir() and not path.exists()):
                _continue(logger, path, epochs_done)


def _continue(logger: Any, path: Path, epochs_done: int) -> None:
    """Make the logger cut its file back to `kept_bytes` just before it writes its first row.

    A checkpoint brings that number back, as it does any callback's. One of version 1 has none.
    """
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    if epochs_done and lines and lines[-1].startswith(f"{epochs_done}{logger.sep}".encode()):
        lines.pop()
    logger.kept_bytes = sum(map(len, lines)) if logger.append or epochs_done else 0
    logger.append, write = True, logger.on_epoch_end

    def on_epoch_end(epoch: int, logs: Any = None) -> None:
        if logger.writer is None:
            os.truncate(path, min(logger.kept_bytes, path.stat().st_size))
            with path.open(newline="") as file:
                header = next(csv.reader(file, delimiter=logger.sep), None)
            logger.append_header = header is None
            if header and epoch:  # this epoch may lack validation, or be the first to have it
                logger.keys = header[1:]
        write(epoch, logs)
        logger.kept_bytes = path.stat().st_size

    logger.on_epoch_end = on_epoch_end
