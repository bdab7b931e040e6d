"""Errors that the user can mend."""

import difflib
import traceback
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

BAD_INPUT = 2  # the exit status after one of these errors
_PLUMBING = ("fleetx", "IPython", "contextlib", "functools")


class InputError(Exception):
    """Bad input. The message names the thing, the cause and the way out."""

    def _render_traceback_(self) -> list[str]:
        """For IPython, where fleetx's own calls would push the message off the screen."""
        calls = traceback.walk_tb(self.__traceback__)
        own = traceback.StackSummary.extract(x for x in calls if _package_of(x[0]) not in _PLUMBING)
        return [*map(str.rstrip, own.format()), f"{type(self).__name__}: {self}"]


class BetweenStepsError(InputError):
    """All ranks raise it together, while no update is under way. So the run is saved first."""


class UnreachableError(InputError):
    """A server gave no clear answer, so a later try may succeed."""


class RankLostError(Exception):
    """Another rank failed or ended, so this one cannot go on."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns '; did you mean X?' for the nearest choice, or '' if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.75)
    return f"; did you mean {by_lower_case[near[0]]}?" if near else ""


def either(choices: Iterable[object]) -> str:
    """Returns 'a, b or c'."""
    *first, last = map(str, choices)
    return f"{', '.join(first)} or {last}" if first else last


def counted(count: int, noun: str) -> str:
    """Returns '1 file' or '2,000 files'."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def clear_library_frames(error: BaseException | None) -> None:
    """Drops the variables of fleetx's and Paddle's calls in its traceback, and in its causes'."""
    while error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        # An error that was kept and raised later also holds the callers of its first place.
        callers = [frame for frame, _ in traceback.walk_stack(frames[-1])] if frames else []
        for frame in frames + callers:
            if _package_of(frame) in ("fleetx", "paddle"):
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


def explain_os_error(error: OSError) -> str:
    cause = error.strerror or first_line(error)
    return f"{error.filename}: {cause}" if error.filename else cause


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
