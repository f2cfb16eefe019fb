from mcp import types

from nlt_dspy.gateway.mcp.brief import brief


def tool(read_only, **schema):
    return types.Tool(
        name="a",
        title="A",
        description="Handle a file, e.g. a note. It is not undone.",
        input_schema={"type": "object", **schema},
        output_schema={"type": "object"},
        annotations=types.ToolAnnotations(read_only_hint=read_only, destructive_hint=True, open_world_hint=False),
    )


def test_only_a_runner_up_that_reads_has_its_description_cut():
    best, reader, writer = brief([tool(True), tool(True), tool(False)])
    assert best["description"] == writer["description"] == "Handle a file, e.g. a note. It is not undone."
    assert reader == {
        "name": "a",
        "description": "Handle a file, e.g. a note. […]",
        "inputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": True},
    }
    assert writer["annotations"] == {"readOnlyHint": False, "destructiveHint": True}


def test_a_schema_loses_only_what_says_nothing():
    kept = {"title": {"title": "Shown on top", "default": {"title": "", "$schema": "x"}}, "$schema": {"enum": [1]}}
    given = {"$schema": "draft", "properties": kept | {"repo_path": {"title": "Repo Path", "minLength": 1}}}
    [found] = brief([tool(True, **given)])
    assert found["inputSchema"] == {"type": "object", "properties": kept | {"repo_path": {"minLength": 1}}}
