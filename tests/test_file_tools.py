"""The built-in file tools stay beneath the workspace, and change only what they are asked to."""

import os
import stat

import pytest
from harness import TIERS, value_of
from toolcell import Sandbox


@pytest.fixture(scope="module", params=TIERS)
def box(request):
    with Sandbox(["read_file", "write_file", "patch", "search_files"], isolation=request.param, timeout=60) as box:
        yield box


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def run(box, work):
    return lambda code: box.execute(f"from hermes_tools import *\n{code}", workspace=work)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_read_gives_the_exact_text_or_a_page_of_it(run, work):
    text = "\ufeffone\r\ntwo\n" + "x" * 200_000 + "\nlast"
    write(work, {"é t.txt": text, "empty": ""})
    code = "[read_file('é t.txt', *page) for page in [(), (2, 1), (4,), (9,)]] + [read_file('empty')]"
    pages = [(page["content"], page["total_lines"], page["truncated"]) for page in value_of(run(code))]
    assert pages == [(text, 4, False), ("two\n", 4, True), ("last", 4, False), ("", 4, False), ("", 0, False)]


def test_read_never_hands_over_damaged_text(run, work):
    write(work, {"menu": b"ok\ncaf\xe9\n"})
    assert "menu: line 2 is not UTF-8" in run("read_file('menu')").error


def test_a_write_replaces_the_file_whole_and_keeps_its_mode(run, work):
    write(work, {"real/run.sh": "old", "locked": "old"})
    (work / "real/run.sh").chmod(0o751)
    (work / "locked").chmod(0o444)
    (work / "link").symlink_to(work / "real/run.sh")
    code = "before = open('link')\nwrite_file('link', 'new\\r\\n')\nbefore.read(), write_file('a/b/c', 'é')"
    before, written = value_of(run(code))
    assert (before, written["bytes_written"], written["dirs_created"]) == ("old", 2, True)
    assert "Permission denied" in run("write_file('locked', '')").error
    assert contents(work) == {"real/run.sh": b"new\r\n", "link": b"new\r\n", "a/b/c": "é".encode(), "locked": b"old"}
    assert (stat.S_IMODE((work / "link").stat().st_mode), (work / "link").is_symlink()) == (0o751, True)


@pytest.mark.parametrize(
    "path", ["../secret", "{outside}/secret", "file-link", "folder-link/secret", "a/../../secret", "loop", "fifo"]
)
def test_no_path_leads_out_or_stalls(run, work, path):
    write(work.parent, {"secret": "private"})
    for name, target in {"file-link": "../secret", "folder-link": work.parent, "loop": "loop"}.items():
        (work / name).symlink_to(target)
    os.mkfifo(work / "fifo")
    calls = [
        "read_file({!r})",
        "write_file({!r}, 'x')",
        "patch({!r}, 'private', 'x')",
        "search_files('private', path={!r})",
    ]
    for call in calls:
        assert "ToolError" in run(call.format(path.format(outside=work.parent))).error
    assert value_of(run("search_files('private', all_files=True)"))["matches"] == []
    assert (work.parent / "secret").read_text() == "private"


def test_a_folder_swapped_for_a_link_leads_nowhere(run, work):
    write(work.parent, {"outside/file": "private", "work/folder/file": "public"})
    (work / "link").symlink_to(work.parent / "outside")
    code = """
import ctypes, threading
done = threading.Event()
def swap():
    while not done.is_set():
        ctypes.CDLL(None).renameat2(-100, b"folder", -100, b"link", 2)
threading.Thread(target=swap).start()
read = read_file.map(["folder/file"] * 1000, return_exceptions=True)
write_file.map([("folder/new", "")] * 300, return_exceptions=True)
done.set()
sorted({r["content"] if type(r) is dict else "refused" for r in read})
"""
    assert value_of(run(code)) == ["public", "refused"]
    assert contents(work.parent / "outside") == {"file": b"private"}


@pytest.mark.parametrize("path", [".git/config", ".git/hooks/new", ".git/commondir", "link"])
def test_what_the_host_runs_is_not_writable(run, work, path):
    write(work, {".git/config": "kept", ".git/hooks/sample": "kept"})
    (work / "link").symlink_to(".git/config")
    before = contents(work)
    assert "read-only to scripts" in run(f"write_file({path!r}, 'x')").error
    assert contents(work) == before


def test_concurrent_patches_all_land(run, work):
    write(work, {"list": "".join(f"item {n};\r\n" for n in range(100))})
    value_of(run("patch.map([('list', f'item {n};\\n', f'done {n};\\n') for n in range(100)])"))
    assert contents(work) == {"list": "".join(f"done {n};\r\n" for n in range(100)).encode()}


V4A = """*** Begin Patch
*** Update File: a.py
*** Move to: moved/a.py
@@ def second
-    return 1
+    return 2
*** Add File: new.txt
+é
*** Delete File: old
*** End Patch"""


def test_a_v4a_patch_applies_whole_or_not_at_all(run, work):
    write(work, {"a.py": b"def first(): # \xe9\r\n    return 1\r\ndef second():\r\n    return 1\r\n"})
    (work / "a.py").chmod(0o700)
    before = contents(work)
    assert "old: No such file" in run(f"patch(mode='patch', patch={V4A!r})").error
    assert (contents(work), sorted(os.listdir(work))) == (before, ["a.py"])
    write(work, {"old": ""})
    report = value_of(run(f"patch(mode='patch', patch={V4A!r})"))
    assert contents(work) == {"moved/a.py": before["a.py"][:-3] + b"2\r\n", "new.txt": "é\n".encode()}
    assert stat.S_IMODE((work / "moved/a.py").stat().st_mode) == 0o700
    assert report["files_deleted"] == [str(work / "a.py"), str(work / "old")]
    assert "+    return 2" in report["diff"]


TREE = {
    ".gitignore": "\ufeffbuild/\r\n*.log\r\n",
    ".hidden": "hit",
    "a.py": "\ufeffhit one\r\nmiss\r\nhit two\r\n",
    "binary": b"\0hit",
    "build/out.py": "hit",
    "src/.gitignore": "!kept.log",
    "src/b.txt": b"hit caf\xe9",
    "src/kept.log": "hit",
    "src/x.log": "hit",
}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("'^hit'", ["a.py:1:hit one", "a.py:3:hit two", "src/b.txt:1:hit caf\ufffd", "src/kept.log:1:hit"]),
        ("'one$', context=1", ["a.py:1:hit one", "a.py:2:miss"]),
        ("'hit', file_glob='*.py', all_files=True", ["a.py:1:hit one", "a.py:3:hit two", "build/out.py:1:hit"]),
        ("'hit', file_glob='!*.{py,txt}'", ["src/kept.log:1:hit"]),
        ("'hit', file_glob='./src/*.txt'", ["src/b.txt:1:hit caf\ufffd"]),
        ("'hit', file_glob='.hid*'", [".hidden:1:hit"]),
        ("'hit', path='src', offset=1", ["src/kept.log:1:hit"]),
        ("'hit', path='src/x.log'", ["src/x.log:1:hit"]),
        ("'hit', offset=1, limit=1", ["a.py:3:hit two"]),
    ],
)
def test_search_by_content(run, work, arguments, expected):
    write(work, TREE)
    matches = value_of(run(f"search_files({arguments})"))["matches"]
    assert ["{path}:{line}:{content}".format(**match) for match in matches] == expected


def test_search_by_name_and_in_other_modes(run, work):
    write(work, TREE)
    code = "search_files('*.txt', 'files'), search_files('hit', output_mode='files_only', limit=2), search_files('hit', output_mode='count')"
    assert value_of(run(code)) == [
        {"matches": [], "files": ["src/b.txt"], "total_count": 1, "truncated": False},
        {"matches": [], "files": ["a.py", "src/b.txt"], "total_count": 3, "truncated": True},
        {"matches": [], "counts": {"a.py": 2, "src/b.txt": 1, "src/kept.log": 1}, "total_count": 4, "truncated": False},
    ]
    assert "re.escape" in run("search_files('a(')").error


def test_search_drops_no_match_of_many(run, work):
    write(work, {f"{n // 100:02}/{n:04}": "hit\n" * 2 for n in range(1500)})
    code = "found = search_files('hit')\nfound['total_count'], [match['path'][3:] for match in found['matches'][::2]]"
    assert value_of(run(code)) == [3000, [f"{n:04}" for n in range(1500)]]
