"""Why toolcell could not run a script. A script that fails is a `Result`, and raises nothing."""


class ToolcellError(Exception):
    """toolcell could not run the script."""


class RefusedError(ToolcellError):
    """The script did not start, so it is safe to try again once the cause is mended."""


class ConnectionLostError(ToolcellError):
    """The server went away. The script may have run, and may have called tools."""


class BusyError(RefusedError):
    """The server's queue is full, or so is its table of sessions."""


class SessionEndedError(RefusedError):
    """The session was closed, has expired, or went with its server."""


class ToolError(ToolcellError):
    """A tool that was called directly has failed."""


class ToolDenied(ToolError):  # noqa: N818, as a script knows it
    """The call was not allowed, not approved or not valid, and reached no tool."""
