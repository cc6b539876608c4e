"""Turns what can go wrong in a long job into one line and a status."""

import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

_LONGEST = 400


def _say(kind: str, message: object) -> None:
    line = " ".join(str(message).split())
    print(f"bnb-core: {kind}: {line if len(line) <= _LONGEST else line[:_LONGEST] + ' …'}", file=sys.stderr)


def _terminate(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def _warn(message: Warning | str, *details: Any, **more: Any) -> None:
    _say("warning", message)


def run(job: Callable[[], None], traceback: bool) -> int:
    """Signals that ask a process to end do so by an exception, which lets the job clean up."""
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # nohup has a signal ignored, and that must last.
    caught = [each for each in endings if signal.getsignal(each) is signal.SIG_DFL]
    try:
        for each in caught:
            signal.signal(each, _terminate)
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            job()
    except KeyboardInterrupt as interruption:
        _say("error", "Interrupted, and nothing was kept")
        return 128 + int(next(iter(interruption.args), signal.SIGINT))
    except Exception as error:
        if traceback:
            raise
        if isinstance(error, ModuleNotFoundError):
            _say("error", f'{error}. Install what the command needs: pip install "./core[hf]", in a clone of bnb-core')
        elif isinstance(error, OSError | ValueError):
            _say("error", error)
        else:
            _say("error", f"{type(error).__name__}: {error} (--traceback shows where)")
        return 1
    finally:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)
    return 0
