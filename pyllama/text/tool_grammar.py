"""Grammars, in llguidance's Lark, that make a reply call tools with arguments that fit their schemas."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial, reduce
from reprlib import repr as brief
from typing import Any

from pyllama.errors import RequestError
from pyllama.text.grammar import Grammar, json_rule
from pyllama.text.syntax import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END, XML, Syntax
from pyllama.text.tools import ANY_TYPE, Tool, listed

_ANY = "(?s:.*)"
_VALUE_END = f"\n{PARAMETER_END}\n"
_MAX_ALTERNATIVES = 256  # met while one argument's anyOf, oneOf and $ref are unfolded


def forced_calls(syntax: Syntax, tools: Collection[Tool], parallel: bool) -> Grammar:
    """The reply is one call, or several."""
    return _grammar(["start: calls", *_calls(syntax, tools, parallel, syntax.before)])


def calls_or_answer(syntax: Syntax, tools: Collection[Tool], parallel: bool, answer: Grammar) -> Grammar:
    """The reply is either calls or content that fits its own grammar."""
    calls = forced_calls(syntax, tools, parallel).source.removeprefix("start: calls")
    return replace(answer, source=f"start: calls | %lark {{\n{answer.source}\n}}{calls}")


def calls_after_text(syntax: Syntax, tools: Collection[Tool], parallel: bool) -> Grammar:
    """The reply is free text, but once it opens a call, that call fits its schema."""
    if syntax.bare:  # these models write either text or calls
        return _grammar(["start: TEXT? | calls", _text(syntax), *_calls(syntax, tools, parallel, syntax.before)])
    opener = syntax.openers[0]
    rules = ["start: TEXT? | lead calls", _text(syntax), f"lead[lazy]: TEXT? {_literal(opener)}"]
    return _grammar([*rules, *_calls(syntax, tools, parallel, syntax.before.removeprefix(opener))])


def no_calls(syntax: Syntax) -> Grammar:
    return _grammar(["start: TEXT?", _text(syntax)])


def _grammar(rules: list[str]) -> Grammar:
    return Grammar.lark("\n".join(rules), "tools")


def _text(syntax: Syntax) -> str:
    """The terminal for text in which no call starts."""
    starts = [f"{_ANY}{_pattern(opener)}{_ANY}" for opener in syntax.openers]
    starts += [rf'\s*(\[\s*)?\{{\s*"(name|type|id|arguments|parameters)"{_ANY}'] if syntax.bare else []
    return f"TEXT: /(?s:.+)/ & ~/{'|'.join(starts)}/"


def _calls(syntax: Syntax, tools: Collection[Tool], parallel: bool, first: str) -> Iterator[str]:
    between = ", " if syntax.listed else f"{syntax.after}\n{syntax.before}"
    joints = {between, between.replace(">\n<", "><")} if syntax is XML else {between}
    more = f"(({' | '.join(map(_literal, sorted(joints)))}) call)*" if parallel else ""
    yield f"calls: {_literal(first)} call {more} {_literal(syntax.after)}"
    yield "call: " + " | ".join(f"tool{index}" for index in range(len(tools)))
    strings: dict[str, str] = {}  # the names of terminals, by their definition
    for index, tool in enumerate(tools):
        yield f"tool{index}: {_xml_call(tool, strings) if syntax is XML else _json_call(tool, syntax)}"
    for definition, name in strings.items():
        yield f"{name}: ({definition}) {_literal(_VALUE_END)}"  # one terminal, or the value would swallow its end


def _json_call(tool: Tool, syntax: Syntax) -> str:
    head = f'{{"name": "{tool.name}", "{syntax.arguments_key}": '
    schema = {**tool.parameters, "type": "object"}
    if schema.get("properties") is not None and schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref")):
        # A schema allows arguments that it does not list, but the function behind it would not know them.
        schema = {"additionalProperties": False, **schema, "properties": _arguments(schema)}
    return f'{_literal(head)} {json_rule(schema, "tools")} "}}"'


def _xml_call(tool: Tool, strings: dict[str, str]) -> str:
    forms = []
    for schema in _alternatives(tool, tool.parameters):
        parameters = []
        for name, argument in _arguments(schema).items():
            if not re.fullmatch(r"[^>\s]([^>\n]*[^>\s])?", name):
                raise _refusal(tool, f"this model cannot write the argument name {brief(name)}")
            values = [rule for one in _alternatives(tool, argument) for rule in _xml_values(tool, one, strings)]
            optional = "" if name in schema.get("required", ()) else "?"
            if values:
                tag = _literal(f"{PARAMETER}{name}>\n")
                parameters.append(f"({tag} ({' | '.join(values)})){optional}")
            elif not optional:
                raise _refusal(tool, f"no value fits the argument {brief(name)}")
        forms.append(" ".join([*parameters, _literal(FUNCTION_END)]))
    return _literal(f"{FUNCTION}{tool.name}>\n") + f" ({' | '.join(forms)})"


def _xml_values(tool: Tool, schema: dict[str, Any], strings: dict[str, str]) -> Iterator[str]:
    """Strings are written as they are, and all else as JSON."""
    types, named = tool.types(schema), listed(schema.get("type", []))
    if not ANY_TYPE.union(["integer"]).issuperset(map(str, named)):
        raise _refusal(tool, f"{brief(schema['type'])} is not a type")
    if "const" in schema or isinstance(schema.get("enum"), list):
        for value in [schema["const"]] if "const" in schema else schema["enum"]:
            yield from (_literal(text + _VALUE_END) for text in _spellings(value))
        return
    if "string" in types and not (types == ANY_TYPE and schema.keys() & {"properties", "items"}):
        yield strings.setdefault(_string(tool, schema), f"STRING{len(strings)}")
    words = [*([True, False] if "boolean" in types else []), *([None] if "null" in types else [])]
    yield from (_literal(text + _VALUE_END) for word in words for text in _spellings(word))
    if others := sorted(types - {"string", "boolean", "null"}):
        if "number" in others and "integer" in named and "number" not in named:
            others[others.index("number")] = "integer"
        yield f"{json_rule(_standalone(tool, {**schema, 'type': others}), 'tools')} {_literal(_VALUE_END)}"


def _spellings(value: object) -> list[str]:
    """Templates write past booleans and nulls as Python does, so models do too."""
    if isinstance(value, str):
        return [value]
    return [json.dumps(value, ensure_ascii=False), *([str(value)] if isinstance(value, bool | None) else [])]


def _string(tool: Tool, schema: dict[str, Any]) -> str:
    """As in JSON Schema, a `format` is only a note."""
    terms = [f"/{_ANY}/", rf"~/({_ANY}\n)?{_pattern(PARAMETER_END)}{_ANY}/"]
    low, high = schema.get("minLength", 0), schema.get("maxLength", "")
    if not re.fullmatch(r"\d+,\d*", lengths := f"{low},{high}"):
        raise _refusal(tool, "minLength and maxLength must be whole numbers")
    if lengths != "0,":
        terms.append(f"/(?s:.{{{lengths}}})/")
    if pattern := str(schema.get("pattern", "")):
        before, after = "" if pattern[0] == "^" else _ANY, "" if re.search(r"(?<!\\)\$$", pattern) else _ANY
        pattern = pattern[0 if before else 1 : None if after else -1]
        pattern = re.sub(r"\\.|[/\n]", lambda match: _pattern(match[0]) if len(match[0]) == 1 else match[0], pattern)
        terms.append(f"/{before}(?:{pattern}){after}/")
    return " & ".join(terms)


def _arguments(schema: dict[str, Any]) -> dict[str, Any]:
    known = schema.get("properties", {})
    return {**known, **{name: {} for name in schema.get("required") or () if name not in known}}


def _alternatives(tool: Tool, schema: object) -> list[dict[str, Any]]:
    """Schemas with no choice or reference at their top, of which a value has to fit one."""
    plain = []
    queue = [_merged(tool, {}, schema)] if schema is not False else []
    for count, one in enumerate(queue):
        if count > _MAX_ALTERNATIVES:
            raise _refusal(tool, f"a schema has more than {_MAX_ALTERNATIVES} alternatives, or refers to itself")
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in one), None)
        rest = {name: value for name, value in one.items() if name != key}
        if key is None:
            plain.append(one)
        elif key == "$ref":
            queue.append(_merged(tool, rest, tool.referent(one)))
        elif not isinstance(one[key], list):
            raise _refusal(tool, f"{key} must be a list")
        elif key == "allOf":
            queue.append(reduce(partial(_merged, tool), one[key], rest))
        else:
            queue += [_merged(tool, rest, choice) for choice in one[key][: _MAX_ALTERNATIVES + 1]]
    return plain


def _merged(tool: Tool, first: dict[str, Any], second: object) -> dict[str, Any]:
    """One schema with the demands of both."""
    if second is True:
        return first
    if not isinstance(second, dict):
        raise _refusal(tool, f"a schema or the target of a $ref is {brief(second)}, not an object")
    merged = dict(first)
    for key, value in second.items():
        if key in ("not", "if", "dependentRequired", "dependentSchemas"):
            raise _refusal(tool, f"{key} is not supported")
        if key == "required" and isinstance(value, list) and all(isinstance(name, str) for name in value):
            merged[key] = [*first.get(key, []), *value]
        elif key == "properties" and isinstance(value, dict):
            earlier = first.get(key, {})
            both = {name: {"allOf": [earlier[name], value[name]]} for name in earlier.keys() & value.keys()}
            merged[key] = earlier | value | both
        elif key in ("required", "properties"):
            raise _refusal(tool, f"{key} cannot be {brief(value)}")
        elif merged.setdefault(key, value) != value and key not in ("title", "description", "default", "examples"):
            raise _refusal(tool, f"two schemas that apply to one value differ in {brief(key)}")
    return merged


def _standalone(tool: Tool, schema: dict[str, Any]) -> dict[str, Any]:
    """An argument's schema, with the tool's whole schema in it if it has references."""
    schema = {key: value for key, value in schema.items() if key != "nullable"}
    if '"$ref"' not in json.dumps(schema):
        return schema
    text = json.dumps({**schema, "$defs": {"tool": tool.parameters}})
    return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/tool')))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _pattern(text: str) -> str:
    return re.sub(r"\W", lambda match: rf"\x{ord(match[0]):02x}", text)


def _refusal(tool: Tool, reason: str) -> RequestError:
    return RequestError(f"tools cannot be enforced: in {tool.name}, {reason}")
