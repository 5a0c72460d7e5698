"""The errors that a user can fix."""

from importlib.util import find_spec


class InputError(ValueError):
    """Bad input. The message is one line: where it is, what was found, and the fix."""


class UndecidedError(InputError):
    """A gate cannot even be run on so little. A command then exits with 3, and not with 2."""


class RejectedError(ConnectionError):
    """A server does not take a request of this form."""


class UnreachableError(InputError, ConnectionError):
    """No server answers at an address."""


class ToolsDroppedError(InputError):
    """A server takes a request's tools, but does not show them to its model."""


def missing_extra(module: str, *, package: str, extra: str) -> str | None:
    """Say how to install the extra that brings `module`, or return None if it is there."""
    if find_spec(module) is not None:
        return None
    return (
        f"{module} is not installed. In a clone of offprints, run: "
        f'pip install ./shared "./packages/{package}[{extra}]"'
    )


def require_extra(*modules: str, package: str, extra: str) -> None:
    """Stop, with the install command, if the extra that brings these modules is missing."""
    for module in modules:
        if advice := missing_extra(module, package=package, extra=extra):
            raise InputError(advice)


def first_line(error: BaseException) -> str:
    """Shorten another library's error to what fits in one line of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
