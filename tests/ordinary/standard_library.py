import datetime
import decimal
import getpass
import hashlib
import inspect
import locale
import mimetypes
import os
import platform
import socket
import ssl
import sys
import uuid
import zoneinfo

print(datetime.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")).isoformat(), decimal.Decimal("1.10") * 3)
print(hashlib.sha256(b"").hexdigest()[:8], len(uuid.uuid4().hex), ssl.create_default_context().check_hostname)
print(getpass.getuser(), os.cpu_count(), platform.system(), mimetypes.guess_type("a.json"))
print(locale.getpreferredencoding().lower(), sys.stdout.encoding, sys.stdin.read(), socket.gethostbyname("localhost"))
print(__name__, __doc__, __spec__, sys.argv == [__file__], sorted(name for name in globals() if name.startswith("__")))
print(inspect.getsource(sys.modules["__main__"]).splitlines()[0])
