import tempfile
import zipfile


def cycle():
    return cycle


class Holder:
    file = open("attribute", "w")  # noqa: SIM115


Holder.file.write("never closed")
unfinished, temporary = (n for n in range(3)), tempfile.NamedTemporaryFile(dir=".")  # noqa: SIM115
text = open("text", "w")  # noqa: SIM115
text.write("never closed")
print(zipfile.is_zipfile("text"), end="")
