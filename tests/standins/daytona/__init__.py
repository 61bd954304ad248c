"""The part of Daytona's SDK that toolcell uses, with its defaults. Commands run on this machine."""

from _standin import fails, record

from daytona import v2


class DaytonaAuthenticationError(Exception):
    pass


DaytonaConnectionError = v2.DaytonaConnectionError


class Daytona:
    def __init__(self, *args, **kwargs):
        record("daytona.Daytona", *args, **kwargs)

    @property
    def v2(self):
        if fails("credentials"):
            raise DaytonaAuthenticationError("configure api_key or jwt_token")
        return v2.Client()
