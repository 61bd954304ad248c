"""`toolcell hermes`, and what it does to a config file."""

import json

import pytest
from hermes_rig import Hermes

pytestmark = pytest.mark.rig

CONFIG = "# Mine.\nsecurity:\n    tirith_enabled: false   # off\n    allow_lazy_installs: no\n"


@pytest.fixture
def hermes(tmp_path):
    hermes = Hermes(tmp_path)
    hermes.config.write_text(CONFIG)
    return hermes


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    with Hermes(tmp_path_factory.mktemp("hermes")).driven() as hermes:
        yield lambda path, on: hermes.inside(f"""
            import pathlib, toolcell, yaml
            from toolcell.hermes._switch import switch
            path = pathlib.Path({str(path)!r})
            try:
                switch(path, on={on})
                result = yaml.safe_load(path.read_bytes())
            except toolcell.ToolcellError as error:
                result = str(error)
        """)


def test_enable_proves_the_override_and_disable_undoes_it(hermes):
    before = hermes.toolcell("status")
    assert before.returncode == 1 and "toolcell hermes enable" in before.stderr
    for action in ("enable", "status"):
        done = hermes.toolcell(action)
        assert done.returncode == 0, done.stderr
        assert (
            "runs in toolcell" in done.stdout
            and "outside the sandbox" in done.stdout
            and "patch, terminal" in done.stdout
        )
    assert hermes.toolcell("disable").returncode == 0 and hermes.config.read_text() == CONFIG


@pytest.mark.parametrize(
    ("line", "named"), [("HERMES_SAFE_MODE=1", "HERMES_SAFE_MODE"), ("TOOLCELL_BIN=absent/toolcell", "could not start")]
)
def test_enable_fails_where_no_script_would_be_confined(hermes, line, named):
    (hermes.home / ".env").write_text(line + "\n")
    done = hermes.toolcell("enable")
    assert done.returncode == 1 and named in done.stderr and "Traceback" not in done.stderr


def test_status_says_when_scripts_go_to_another_back_end(hermes):
    hermes.configure(terminal={"backend": "docker"})
    assert "docker, so scripts run there" in hermes.toolcell("status").stdout


def test_enable_edits_the_active_profile(hermes):
    (hermes.home / "profiles/job").mkdir(parents=True)
    (hermes.home / "profiles/job/config.yaml").write_text(CONFIG)
    (hermes.home / "active_profile").write_text("job")
    assert hermes.toolcell("enable").returncode == 0
    assert "toolcell" in (hermes.home / "profiles/job/config.yaml").read_text() and hermes.config.read_text() == CONFIG


def test_an_interpreter_without_hermes_is_named(hermes):
    hermes.run(hermes.python, "-m", "venv", "--without-pip", "bare")
    hermes.python = hermes.work / "bare/bin/python"
    done = hermes.toolcell("enable")
    assert done.returncode == 1 and f"Hermes is not installed for {hermes.python}" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment\n",
        CONFIG,
        "\ufeff" + CONFIG.replace("\n", "\r\n"),
        "prompt: |\n  é plugins:\n\n# end\n",
        "plugins:  # mine\n    # first\n    enabled:\n        - a  # why\n    entries:\n        a: {x: 1}\nz: 1\n",
        "plugins:\r\n  enabled:\r\n  - a\r\nz: 1\r\n",
        "plugins:\n  enabled: []  # none\n",
        "plugins:\n  enabled: [a, 'b']\n  entries:\n    toolcell:\n      profile: cell.toml\n",
    ],
)
def test_enable_and_disable_leave_every_other_byte(switch, tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_bytes(text.encode())
    found = switch(path, True)["plugins"]
    enabled = path.read_bytes()
    assert "toolcell" in found["enabled"] and found["entries"]["toolcell"]["allow_tool_override"] is True
    assert enabled.count(b"\r\n") == (enabled.count(b"\n") if "\r" in text else 0)
    switch(path, True)
    assert path.read_bytes() == enabled
    switch(path, False)
    assert path.read_bytes() == text.encode()


@pytest.mark.parametrize(
    "text",
    [
        "a: 1 # kept",
        "plugins: # kept\n",
        "plugins: null # kept\n",
        "plugins: {} # kept\n",
        json.dumps({"a": 1, "plugins": {"enabled": ["a"]}}, indent=2) + " # kept",
        "plugins:\n  enabled:\n  disabled:\n  - toolcell # kept\n  entries:\n    toolcell: {allow_tool_override: false}\n",
        "plugins:\n  enabled:\n    - toolcell # kept\n  disabled: [a, toolcell]\n",
    ],
)
def test_other_shapes_of_config_keep_their_comments(switch, tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    found = switch(path, True)["plugins"]
    assert found["enabled"].count("toolcell") == 1 and "toolcell" not in (found.get("disabled") or [])
    assert found["entries"]["toolcell"]["allow_tool_override"] is True
    assert not isinstance(switch(path, False), str)
    assert "# kept" in path.read_text() and "allow_tool_override" not in path.read_text()


@pytest.mark.parametrize(
    "text", ["a: [", "- a list\n", "mine: &both [a]\nplugins:\n  enabled: *both\n", "plugins: some\n"]
)
def test_a_config_that_cannot_be_edited_safely_is_left_alone(switch, tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    assert str(path) in switch(path, True) and path.read_text() == text


def test_a_linked_config_keeps_its_link_and_mode(switch, tmp_path):
    (tmp_path / "real").touch(0o640)
    (tmp_path / "link").symlink_to("real")
    switch(tmp_path / "link", True)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").stat().st_mode & 0o777 == 0o640
