class Error(Exception):
    pass


class AuthError(Error):
    pass
