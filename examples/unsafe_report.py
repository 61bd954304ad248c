"""A model might write this when asked "where is this project's unsafe code, and is it explained?".

It searches and reads the source tree through tools. Only the few lines that it prints go back.
"""

from collections import Counter

from hermes_tools import read_file, search_files

blocks = search_files(r"\bunsafe \{", file_glob="*.rs")["matches"]
per_file = Counter(block["path"] for block in blocks)
sources = dict(zip(per_file, (file["content"].splitlines() for file in read_file.map(per_file))))

print(f"{len(blocks)} unsafe blocks in {len(per_file)} files")
for path, count in per_file.most_common():
    print(f"  {path:<40} {count:>3} in {len(sources[path])} lines")

unexplained = [
    f"{block['path']}:{block['line']}"
    for block in blocks
    if not any("SAFETY:" in line for line in sources[block["path"]][max(block["line"] - 6, 0) : block["line"]])
]
print("without a SAFETY comment:", ", ".join(unexplained) or "none")
