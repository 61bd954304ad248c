"""`hermes_tools`: whatever a tool is called or says of itself, the module is valid and that stays text."""

import random

import pytest
from harness import value_of
from toolcell import RefusedError, Sandbox, Tool

AWKWARD = [
    "get-user",
    "get_user",
    "from",
    "None",
    "1st",
    "é",
    "e\u0301",
    "ﬁ",
    "fi",
    "名前",
    "😀",
    " ",
    "__debug__",
    "__getattr__",
]
AWKWARD += [
    "call",
    "str",
    "_tools",
    "ToolError",
    "arguments",
    "self",
    'a"""b',
    "a\\",
    "a\nb",
    "a\0",
    "x=print(1)",
    "\u2028",
    "*",
]


def described(name, properties, description="", **schema):
    return Tool(
        lambda **arguments: [name, arguments],
        name,
        description or " ",
        {"type": "object", "properties": properties, **schema},
    )


def test_any_name_and_description_stays_text(cell_python):
    draw = random.Random(1)
    names = list(dict.fromkeys(AWKWARD + ["".join(draw.choices(AWKWARD, k=3)) for _ in range(150)]))
    keys = {name: draw.sample(names, 4) for name in names}
    properties = {
        name: {key: {"description": key, "default": key, "enum": [key, 1]} for key in keys[name]} for name in names
    }
    code = """
import hermes_tools
functions = [getattr(hermes_tools, name) for name in hermes_tools.__all__[7:]]
[[function(1, 1), function.__doc__] for function in functions]
"""
    with Sandbox([described(name, properties[name], f"<{name}>") for name in names], python=cell_python) as box:
        result = box.execute(code)
    assert result.output == ""
    for name, ((called, arguments), documentation) in zip(names, value_of(result), strict=True):
        first, second, *_ = keys[name]
        assert (called, arguments) == (name, {first: 1, second: 1})
        assert f"<{name}>".split() == documentation.split()[: len(f"<{name}>".split())]


@pytest.fixture(scope="module")
def box(cell_python):
    properties = {
        "user-id": {"type": "string", "description": "Who."},
        "from": {"type": "integer", "default": 5},
        "tags": {"type": "array", "items": {"type": "string"}},
        "note": {"type": ["string", "null"]},
        "last": {"type": "boolean"},
    }
    tools = [described("get-user", properties, "Find a user.", required=["user-id", "last"]), described("other", {})]
    with Sandbox(tools, python=cell_python) as box:
        yield box


def test_signature_and_documentation(box):
    code = "import inspect\nfrom hermes_tools import get_user\nstr(inspect.signature(get_user)).replace(chr(39), ''), inspect.getdoc(get_user)"
    assert value_of(box.execute(code)) == [
        "(user_id: str, from_: int = 5, tags: list[str] = Ellipsis, note: str | None = Ellipsis, last: bool = Ellipsis)",
        "Find a user.\n\nuser_id: Who.",
    ]


@pytest.mark.parametrize(
    ("call", "sent"),
    [
        ("get_user('u', 1, last=True)", {"from": 1}),
        ("get_user(user_id='u', tags=None, note=None, last=True)", {"note": None}),
        ("get_user.map([{'user-id': 'u', 'from_': 2, 'last': True}])[0]", {"from": 2}),
        ("await get_user.aio(__import__('pathlib').Path('u'), last=True)", {}),
    ],
)
def test_arguments_go_by_the_schemas_names(box, call, sent):
    assert value_of(box.execute(f"from hermes_tools import get_user\n{call}")) == [
        "get-user",
        {"user-id": "u", "last": True, **sent},
    ]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("get_user('u')", 'ToolDenied: get-user: "last" is a required property'),
        (
            "get_user('u', tags=[1], last=True)",
            'ToolDenied: get-user: argument tags/0: the value is not of type "string"',
        ),
        ("get_user({1}, last=True)", "ToolDenied: get-user: the arguments are not JSON: set has no JSON form"),
        ("get_user()", "TypeError: get_user() missing 1 required positional argument: 'user_id'"),
    ],
)
def test_bad_arguments_are_named(box, call, error):
    result = box.execute(f"from hermes_tools import get_user\n{call}")
    assert (result.error.endswith(error), result.tool_calls_made) == (True, 0), result.error


def test_a_tool_that_is_not_allowed_is_not_there(box):
    result = box.execute(
        "import hermes_tools\nprint(hasattr(hermes_tools, 'other'))\nfrom hermes_tools import other", allow=["get-user"]
    )
    assert result.output == "False\n"
    assert result.error.endswith("ImportError: 'other' is not a tool that this run may call. Allowed: get_user")
    assert box.execute("from hermes_tools import other", allow=[]).error.endswith("Allowed: none")
    with pytest.raises(RefusedError, match="can only narrow"):
        box.execute("", allow=["read_file"])


def test_helpers(box):
    code = r"""
from hermes_tools import json_parse, retry, shell_quote
answers = [ValueError, ValueError, int]
def flaky():
    if (answer := answers.pop(0)) is ValueError:
        raise answer
    return "third"
json_parse('\ufeff"a\tb"'), shell_quote("a b"), retry(flaky, delay=0)
"""
    assert value_of(box.execute(code)) == ["a\tb", "'a b'", "third"]


def test_a_schema_cannot_fetch_a_reference(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with pytest.raises(RefusedError, match="input_schema is not valid"):
        Sandbox([described("tool", {"a": {"$ref": (tmp_path / "schema.json").as_uri()}})])
