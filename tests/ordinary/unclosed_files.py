import gzip
import zipfile


def cycle():
    return cycle


text = open("text", "w")  # noqa: SIM115
text.write("never closed")
packed = gzip.GzipFile("packed.gz", "wb", mtime=0)
packed.write(b"never closed")
print(zipfile.is_zipfile("text"), end="")
