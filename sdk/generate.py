#!/usr/bin/env python3
"""Writes the clients' types and routes from the server's OpenAPI document.

sdk/generate.py TURNHOST            TURNHOST is the binary, such as target/debug/turnhost
sdk/generate.py TURNHOST --check    writes nothing, and fails if a file or a client is behind the document
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import textwrap
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

SDK = Path(__file__).parent
WIDTH = 110
NOTICE = "The API's types and routes. sdk/generate.py writes this file from the OpenAPI document."
# The fields of NewRun that a client fills in from its own arguments. The others are TurnOptions.
FILLED_IN = ("prompt", "tools", "output_schema")
PYTHON_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


def read_document(binary: str) -> Schema:
    """Asks a server of our own, which has an empty home."""
    token = secrets.token_hex()
    command = [binary, "serve", "--json", "--listen=127.0.0.1:0", "--until-stdin-ends", "--worker=rust"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("TURNHOST_")}
    with tempfile.TemporaryDirectory() as home:
        env |= {"TURNHOST_HOME": home, "TURNHOST_TOKEN": token}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"] + "/openapi.json"
            request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                document: Schema = json.load(response)
    return document


def operations(document: Schema) -> Iterator[tuple[str, str, str, Schema]]:
    """The id, method, path and description of each route that a client covers."""
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if path.startswith("/v1/"):
                yield operation["operationId"], method.upper(), path, operation


def named_schemas(document: Schema) -> dict[str, Schema]:
    """The document's schemas and TurnOptions, each after those that it refers to."""
    schemas = dict(document["components"]["schemas"])
    options = {
        name: field for name, field in schemas["NewRun"]["properties"].items() if name not in FILLED_IN
    }
    schemas["TurnOptions"] = {**schemas["NewRun"], "properties": options, "required": []}
    ordered: dict[str, Schema] = {}

    def add(name: str) -> None:
        for other in schemas:
            if other != name and f'/schemas/{other}"' in json.dumps(schemas[name]):
                add(other)
        ordered.setdefault(name, schemas[name])

    for name in schemas:
        add(name)
    return ordered


def alternatives(schema: Schema) -> Iterator[Schema]:
    """Splits a union into schemas of one type each."""
    if "oneOf" in schema:
        for part in schema["oneOf"]:
            yield from alternatives(part)
    elif isinstance(schema.get("type"), list):
        yield from ({**schema, "type": kind} for kind in schema["type"])
    else:
        yield schema


def reference(schema: Schema) -> str:
    return str(schema["$ref"]).rpartition("/")[2]


def names(schema: Schema) -> list[str]:
    return [json.dumps(name) for name in schema["enum"] if name is not None]


def flatten(schema: Schema) -> tuple[list[str], Schema]:
    """The schemas that an object extends, and its own part."""
    parts = schema.get("allOf", [schema])
    return [reference(part) for part in parts if "$ref" in part], next(p for p in parts if "$ref" not in p)


def wrap(schema: Schema, margin: str) -> list[str]:
    text = schema.get("description", "")
    return textwrap.wrap(text, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)


def python_type(schema: Schema) -> str:
    def single(part: Schema) -> str:
        match part.get("type"):
            case _ if "$ref" in part:
                return reference(part)
            case "string" if "enum" in part:
                return f"Open[Literal[{', '.join(names(part))}]]"
            case "array":
                return f"list[{python_type(part['items'])}]"
            case "object":
                return f"dict[str, {python_type(part.get('additionalProperties', {}))}]"
            case None:
                return "Any"
            case kind:
                return PYTHON_SCALARS[kind]

    return " | ".join(map(single, alternatives(schema)))


def python(document: Schema) -> Iterator[str]:
    yield f'"""{NOTICE}"""\n'
    yield "# ruff: noqa: E501, I001\n# fmt: off\n"
    yield "from typing import Any, Literal, Required, TypedDict\n\nfrom ._model import Model, Open\n"
    for name, schema in named_schemas(document).items():
        bases, own = flatten(schema)
        if "properties" not in own:
            yield from [*wrap(schema, "# "), f"{name} = {python_type(schema)}\n"]
            continue
        # Only what a client sends is closed to other fields.
        is_sent = own.get("additionalProperties") is False
        yield from wrap(schema, "# ")
        yield f"class {name}({'TypedDict, total=False' if is_sent else ', '.join(bases) or 'Model'}):"
        for field, value in own["properties"].items():
            kind, is_required = python_type(value), field in own.get("required", [])
            if is_sent and is_required:
                kind = f"Required[{kind}]"
            elif not is_sent and not is_required:
                kind = f"{kind.removesuffix(' | None')} | None = None"
            yield from [*wrap(value, "    # "), f"    {field}: {kind}"]
        yield ""
    routes = list(operations(document))
    yield f"Operation = Literal[{', '.join(json.dumps(name) for name, *_ in routes)}]\n"
    yield "ROUTES: dict[Operation, tuple[str, str]] = {"
    yield from (f'    "{name}": ("{method}", "{path}"),' for name, method, path, _ in routes)
    yield "}"


def typescript_type(schema: Schema) -> str:
    def single(part: Schema) -> str:
        match part.get("type"):
            case _ if "$ref" in part:
                return reference(part)
            case "string" if "enum" in part:
                return " | ".join(names(part))
            case "array":
                return f"Array<{typescript_type(part['items'])}>"
            case "object":
                return f"Record<string, {typescript_type(part.get('additionalProperties', {}))}>"
            case None:
                return "unknown"
            case kind:
                return "number" if kind == "integer" else str(kind)

    return " | ".join(map(single, alternatives(schema)))


def typescript_fields(fields: dict[str, Schema], required: list[str], margin: str) -> Iterator[str]:
    for name, value in fields.items():
        yield from typescript_comment(value, margin)
        kind = typescript_type(value)
        yield f"{margin}{name}: {kind};" if name in required else f"{margin}{name}?: {kind} | undefined;"


def typescript_comment(schema: Schema, margin: str) -> list[str]:
    text = " ".join(schema.get("description", "").split()).replace("*/", "* /")
    return [f"{margin}/** {text} */"] if text else []


def json_type(message: Schema) -> str:
    content = message.get("content", {}).get("application/json")
    return typescript_type(content["schema"]) if content else "never"


def typescript(document: Schema) -> Iterator[str]:
    yield f"// {NOTICE}\n// biome-ignore-all format: generated\n"
    for name, schema in named_schemas(document).items():
        bases, own = flatten(schema)
        yield from typescript_comment(schema, "")
        if "properties" not in own:
            yield f"export type {name} = {typescript_type(schema)};\n"
            continue
        yield f"export interface {name} {'extends ' + ', '.join(bases) + ' ' if bases else ''}{{"
        yield from [*typescript_fields(own["properties"], own.get("required", []), "  "), "}\n"]
    routes = list(operations(document))
    yield "export interface Operations {"
    for name, _, _, operation in routes:
        given = [it for it in operation.get("parameters", []) if it["in"] != "header"]
        fields = {it["name"]: {"description": it.get("description", ""), **it["schema"]} for it in given}
        required = [it["name"] for it in given if it.get("required")]
        yield f"  {name}: {{"
        if fields:
            yield from ["    parameters: {", *typescript_fields(fields, required, "      "), "    };"]
        else:
            yield "    parameters: Record<string, never>;"
        yield f"    body: {json_type(operation.get('requestBody', {}))};"
        yield f"    response: {json_type(operation['responses'][min(operation['responses'])])};\n  }};"
    yield "}\n\nexport const ROUTES = {"
    yield from (f'  {name}: ["{method}", "{path}"],' for name, method, path, _ in routes)
    yield "} as const;"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    document = read_document(arguments.binary)
    problems = []
    for path, lines in [
        (SDK / "python/src/turnhost/client/api.py", python(document)),
        (SDK / "typescript/src/client/api.ts", typescript(document)),
    ]:
        text = "\n".join(lines) + "\n"
        if not arguments.check:
            path.write_text(text)
        elif path.read_text() != text:
            problems.append(f"{path} is behind the document; run sdk/generate.py {arguments.binary}")
        client = "".join(other.read_text() for other in path.parent.glob(f"*{path.suffix}") if other != path)
        unused = [name for name, *_ in operations(document) if f'"{name}"' not in client]
        problems += [f"the client in {path.parent} has no method for {name}" for name in unused]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
