"""`cases.jsonl`: model-written scripts of the kinds that break sandboxes, with their right results."""

import base64
import json
import time

import pytest
from harness import ROOT, TIERS, Setup

CASES = [json.loads(line) for line in (ROOT / "tests/cases.jsonl").read_text().splitlines()]


def as_bytes(content):
    return content.encode() if isinstance(content, str) else base64.b64decode(content["base64"])


@pytest.mark.parametrize("setup", [Setup(tier, door=door) for tier in TIERS for door in ("sdk", "cli")], ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(machine, case):
    expect = case["expect"]
    if case["id"] == "own-loopback-server" and machine.setup.tier == "landlock":
        expect = {"status": "error", "error_contains": ["PermissionError"]}
    for name, content in case.get("files", {}).items():
        (machine.workspace / name).parent.mkdir(exist_ok=True)
        (machine.workspace / name).write_bytes(as_bytes(content))
    tools = ["read_file", "write_file", "patch", "search_files", *["terminal"] * ("terminal" in case["code"])]
    options = {"workspace": machine.workspace, "tools": tools}

    started = time.monotonic()
    result = machine.execute(case["code"], case.get("stdin", ""), timeout=case.get("timeout", 60), **options)

    assert time.monotonic() - started < expect.get("max_seconds", 120)
    assert result.status == expect["status"], result
    assert result.output == expect.get("output_equals", result.output)
    assert result.exit_code == expect.get("exit_code", result.exit_code)
    for field in ("output", "stderr", "error"):
        for text in expect.get(f"{field}_contains", []):
            assert text in getattr(result, field)
    for name, content in expect.get("files", {}).items():
        assert (machine.workspace / name).read_bytes() == as_bytes(content)
