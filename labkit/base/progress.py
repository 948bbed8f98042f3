"""What long work is doing, a line at a time on stderr.

To silence it: `logging.getLogger("labkit.progress").setLevel("WARNING")`.
"""

import logging
import sys


class _OnStderr(logging.Handler):
    """A notebook or a redirection replaces sys.stderr, so it is looked up for each line."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"labkit: {record.getMessage()}", file=sys.stderr, flush=True)


_log = logging.getLogger("labkit.progress")
_log.addHandler(_OnStderr())
_log.setLevel(_log.level or logging.INFO)
_log.propagate = False


def announce(doing: str) -> None:
    """Call it before anything that can take more than a few seconds."""
    _log.info(doing)
