import os
import pathlib
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile

os.umask(0o027)
pathlib.Path("a/b").mkdir(parents=True)
pathlib.Path("a/b/é f.sh").write_text("#!/bin/sh\necho ran\n")
os.chmod("a/b/é f.sh", 0o750)
os.utime("a/b/é f.sh", (1e9, 1e9))
os.symlink("b/é f.sh", "a/link")
os.link("a/b/é f.sh", "a/hard")
os.symlink("not-yet", "dangling")
pathlib.Path("dangling").write_text("made")
os.mkfifo("fifo")
os.unlink("fifo")
shutil.copytree("a", "c", symlinks=True)
os.rename("c/b", "moved")
print(subprocess.check_output(["a/link"]), os.stat("moved/é f.sh").st_mtime, oct(os.stat("a/b").st_mode))
with tempfile.TemporaryDirectory() as folder:
    with tarfile.open(f"{folder}/t.tar", "w") as archive:
        archive.add("a")
    subprocess.run(["tar", "xf", f"{folder}/t.tar", "--no-same-owner", "-C", folder], check=True)
    shutil.move(f"{folder}/a/b", "returned")
shutil.rmtree("c")
os.truncate("a/hard", 10)
for attempt in (lambda: os.mkdir("a"), lambda: os.rmdir("a"), lambda: os.unlink("none"), lambda: os.mkdir("no/where")):
    try:
        attempt()
    except OSError as error:
        print(error)
database = sqlite3.connect("data.db")
print(database.execute("pragma journal_mode=wal").fetchall())
with database:
    database.execute("create table t as select 1 as n")
print(database.execute("select * from t").fetchall())
database.close()
os.unlink("data.db")
