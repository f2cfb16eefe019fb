import json
from pathlib import Path

import pytest
import yaml
from fastapi import FastAPI
from pydantic import BaseModel

import nlt_dspy as nlt
from nlt_dspy.tools.schema import validator_for

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def api(paths, **schemas):
    return {"openapi": "3.0.3", "info": {"title": "Zoo"}, "paths": paths, "components": {"schemas": schemas}}


def posting(schema, **fields):
    return {"/pets": {"post": {"requestBody": {"content": {"application/json": {"schema": schema}}}, **fields}}}


def accepts(tool, **arguments):
    return validator_for(tool.parameters).is_valid(arguments)


@pytest.mark.parametrize(("name", "write"), [("api.json", json.dumps), ("api.yaml", yaml.safe_dump)])
def test_each_operation_is_a_tool(name, write):
    shared = [{"name": "id", "in": "path", "schema": TEXT}, {"name": "Authorization", "in": "header", "schema": TEXT}]
    own = [{"name": "id", "in": "path", "schema": WHOLE, "description": "Its number"}]
    get = {"operationId": "getPet", "summary": "One pet", "description": "With its age.", "parameters": own}
    Path(name).write_text(write(api({"/pets/{id}": {"parameters": shared, "get": get, "delete": {}}})))
    tools = {tool.name: tool for tool in nlt.read_tools(name)}
    read, delete = tools["getPet"], tools["delete_pets_by_id"]
    assert (read.description, read.read_only, read.required) == ("One pet\nWith its age.", True, ["id"])
    assert read.properties == {"id": WHOLE | {"description": "Its number"}}
    assert (delete.read_only, delete.properties) == (False, {"id": TEXT})


def test_a_bodys_fields_are_arguments_and_may_form_a_cycle():
    base = {"properties": {"id": WHOLE | {"readOnly": True}, "name": TEXT}, "required": ["id", "name"]}
    pet = {"allOf": [ref("Base"), {"properties": {"mother": ref("Pet")}}]}
    (tool,) = nlt.read_tools(api(posting(ref("Pet")), Base=base, Pet=pet, Unused=TEXT))
    assert (list(tool.properties), tool.required) == (["name", "mother"], ["name"])
    assert set(tool.parameters["$defs"]) == {"Base", "Pet"}
    assert accepts(tool, name="Rex", mother={"name": "Bo", "mother": {"name": "Al"}})
    assert not accepts(tool, name="Rex", mother={"name": "Bo", "mother": {"name": 3}})


@pytest.mark.parametrize(
    "body", [{"type": "array", "items": TEXT}, {"properties": {"id": TEXT}}, {"oneOf": [TEXT, WHOLE]}]
)
def test_a_body_that_cannot_join_the_parameters_is_one_argument(body):
    (tool,) = nlt.read_tools(api(posting(body, parameters=[{"name": "id", "in": "query", "schema": WHOLE}])))
    assert tool.properties == {"id": WHOLE, "body": body}


def test_openapis_own_keywords_become_json_schema_and_fields_of_their_names_stay():
    fields = {
        "example": WHOLE | {"nullable": True, "minimum": 0, "exclusiveMinimum": True},
        "nullable": TEXT | {"enum": ["cat"], "nullable": True},
        "xml": {"type": ["string", "null"]},
    }
    (tool,) = nlt.read_tools(api(posting({"properties": fields})))
    assert accepts(tool, example=None, nullable=None, xml=None) and accepts(tool, example=1, nullable="cat")
    assert not accepts(tool, example=0) and not accepts(tool, nullable="dog") and not accepts(tool, xml=1)


def test_swagger_2():
    body = {"name": "pet", "in": "body", "schema": {"$ref": "#/definitions/Pet"}}
    photo = {"name": "photo", "in": "formData", "type": "file", "required": True}
    document = {
        "swagger": "2.0",
        "paths": {
            "/pets": {"post": {"parameters": [{"$ref": "#/parameters/tags"}, body]}, "put": {"parameters": [photo]}}
        },
        "parameters": {"tags": {"name": "tags", "in": "query", "type": "array", "items": TEXT}},
        "definitions": {"Pet": {"properties": {"name": TEXT}, "required": ["name"]}},
    }
    post, put = nlt.read_tools(document)
    assert (post.properties, post.required) == ({"tags": {"type": "array", "items": TEXT}, "name": TEXT}, ["name"])
    assert (put.properties, put.required) == ({"photo": TEXT | {"format": "binary"}}, ["photo"])


def test_schemas_that_double_at_each_level_are_written_once():
    levels = {f"L{n}": {"properties": {"a": ref(f"L{n + 1}"), "b": ref(f"L{n + 1}")}} for n in range(40)}
    (tool,) = nlt.read_tools(api(posting(ref("L0")), **levels, L40=TEXT))
    assert len(tool.parameters["$defs"]) == 40


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (api(posting({"properties": {"a": {"$ref": "pet.yaml#/Pet"}}})), "POST /pets: .*never fetched"),
        (api(posting(ref("Gone"))), "POST /pets: .*points at nothing"),
        (api(posting(ref("A")), A=ref("B"), B=ref("A")), "only to other references"),
        (api({"/a": {"get": {"parameters": [{"in": "query"}]}}}), "GET /a: .*not valid OpenAPI"),
        (api({"/a": {"get": {"operationId": "x"}, "put": {"operationId": "x"}}}), "PUT /a: 'x' names two"),
        (api({}), "no operations"),
    ],
)
def test_a_fault_is_named_with_its_operation(document, said):
    with pytest.raises(nlt.InputError, match=said):
        nlt.read_tools(document)


class Folder(BaseModel):
    name: str
    inside: list["Folder"] = []


def test_what_fastapi_writes_in_openapi_3_1():
    app = FastAPI()

    @app.put("/drives/{drive}", operation_id="save")
    def save(drive: int, folder: Folder, note: str | None = None):
        """Store a folder."""

    (tool,) = nlt.read_tools(app.openapi())
    assert (list(tool.properties), tool.required) == (["drive", "note", "name", "inside"], ["drive", "name"])
    assert accepts(tool, drive=1, note=None, name="a", inside=[{"name": "b", "inside": []}])
    assert not accepts(tool, drive=1, name="a", inside=[{}])
