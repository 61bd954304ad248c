"""Schemathesis, against the server's own OpenAPI document."""

import json
import os
import re
import subprocess

import pytest
from harness import ROOT, Server

pytestmark = pytest.mark.rig

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,no_fault_behind_200"


@pytest.mark.timeout(900)
def test_every_route_is_reached_and_answers_as_documented(tmp_path):
    (tmp_path / "profile.toml").write_text("[limits]\ntimeout_seconds = 30\noutput_kb = 4\nmemory_mb = 256")
    with Server(f"--profile={tmp_path}/profile.toml", "--tools=terminal") as server, server.client() as http:
        command = [ROOT / "target/rigs/schemathesis/bin/schemathesis", "run", f"{server.url}/openapi.json"]
        command += [f"--header=Authorization: Bearer {server.token}", f"--checks={CHECKS}", "--request-timeout=120"]
        command += ["--seed=1", "--max-examples=50", "--phases=examples,coverage,fuzzing", "--generation-database=none"]
        command += ["--suppress-health-check=all", "--no-shrink", "--continue-on-failure", "--no-color"]
        command += ["--report=har", "--report-har-path=sent.har"]
        environment = {"PATH": os.defpath, "TOOLCELL_URL": server.url, "TOOLCELL_TOKEN": server.token}
        environment |= {"SCHEMATHESIS_HOOKS": str(ROOT / "tests/rigs/schemathesis_hooks.py"), "PYTHONHASHSEED": "1"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        print(done.stdout, done.stderr)
        paths, log = http.get("/openapi.json").json()["paths"], server.log_file.read_text()

    # The hooks make requests too, so the log has more than Schemathesis's own record.
    assert [line for line in log.splitlines() if '"status":5' in line or "panicked" in line] == []
    entries = json.loads((tmp_path / "sent.har").read_text())["log"]["entries"]
    urls = [entry["request"]["url"].removeprefix(server.url) for entry in entries if entry["response"]["status"] == 200]
    reached = {re.sub(r"(?<=/v1/sessions/)[^/]+", "{id}", url.partition("?")[0]) for url in urls}
    assert set(paths) - reached <= {"/openapi.json", "/v1/ws"}
    assert done.returncode == 0, "Schemathesis found faults; see its output"


def test_a_session_opens_with_a_null_body_if_the_document_allows_one():
    with Server() as server, server.client() as http:
        content = http.get("/openapi.json").json()["paths"]["/v1/sessions"]["post"]["requestBody"]["content"]
        is_allowed = {"type": "null"} in content["application/json"]["schema"].get("oneOf", [])
        assert http.post("/v1/sessions", content="null").status_code == (200 if is_allowed else 400)
