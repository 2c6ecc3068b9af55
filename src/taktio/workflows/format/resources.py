"""What steps refer to, besides facets: schemas, pools, MCP servers, and system inputs and effects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import msgspec

from taktio._project import NESTING, Node, Place, choose_from, convert, quote, refusal

from .facets import Facets
from .lookup import YAML, Lookup
from .model import McpServer, PoolEntry
from .settings import Settings
from .sources import Sources
from .syntax import EFFECT, POOL_FILE, SYSTEM_INPUT


def check_unique(names: Iterable[Node], what: str) -> list[str]:
    seen: dict[str, Node] = {}
    for name in names:
        if name.text() in seen:
            cause = f"the {what} {name.describe()} is also at {seen[name.text()].place}"
            raise name.error(cause, "Rename one of them.")
        seen[name.text()] = name
    return list(seen)


@dataclass(frozen=True)
class Resources:
    """Everything that the steps of one workflow, `document`, can name."""

    document: Node
    lookup: Lookup
    sources: Sources
    settings: Settings

    @property
    def facets(self) -> Facets:
        return Facets(self.document, self.lookup, self.sources)

    def require_opt_in(self, opt_in: str, what: str, at: Node) -> None:
        if opt_in not in self.settings.opt_ins:
            key, flag = opt_in.split(".")
            fix = f"If you trust this file, put `{key}: {{{flag}: true}}` in .takt/config.yaml."
            raise at.error(f"{what} in a workflow file is off by default", fix)

    def pool(self, name: Node) -> tuple[PoolEntry, ...]:
        pools = self.document["facet_pools"].mapping()
        if name.text() not in pools:
            fix = choose_from(name.text(), pools, otherwise="Declare it there.")
            raise name.error(f"{name.describe()} is not in `facet_pools`", fix)
        pool, facets = pools[name.text()], self.facets
        if bool(uses := pool["uses"]) == bool(pool["candidates"]):
            raise pool.error("a pool needs either `uses` or `candidates`", "Write one of the two.")
        if uses:
            if (path := self.lookup.find("facet-pools", uses.text(), YAML)) is None:
                fix = self.lookup.advice("facet-pools", uses.text(), YAML)
                raise uses.error(f"the facet pool {uses.describe()} was not found", fix)
            pool = self.sources.check(self.sources.document(path), POOL_FILE)
            facets = Facets(pool, self.lookup.for_workflow(path), self.sources)
        check_unique((entry["id"] for entry in pool["candidates"]), "id")
        return tuple(
            PoolEntry(
                entry["id"].text(),
                entry["description"].text(),
                facets.many("policy", entry["policy"]),
                facets.many("knowledge", entry["knowledge"]),
            )
            for entry in pool["candidates"]
        )

    def schema(self, ref: Node) -> dict[str, Any]:
        name = (self.document["schemas"][ref.text()] or ref).text()
        if (path := self.lookup.find("schemas", name, (".json",))) is None:
            raise ref.error(
                f"the schema {quote(name)} was not found", self.lookup.advice("schemas", name, (".json",))
            )
        return _parse_schema(self.sources.charge_text(self.sources.text(path), ref), str(path))

    def mcp_servers(self, step: Node) -> tuple[McpServer, ...]:
        declared, servers = self.document["mcp_servers"].mapping(), {}
        for name in step["mcp"]:
            if name.text() not in declared:
                fix = choose_from(name.text(), declared, otherwise="Declare it there.")
                raise name.error(f"{name.describe()} is not in the workflow's `mcp_servers`", fix)
            servers[name.text()] = declared[name.text()]
        servers |= step["mcp_servers"].mapping()
        return tuple(self._mcp_server(name, server) for name, server in servers.items())

    def _mcp_server(self, name: str, server: Node) -> McpServer:
        transport = server["type"].optional_text() or ("http" if server["url"] else "stdio")
        if not server[needed := "command" if transport == "stdio" else "url"]:
            raise server.error(f"the {transport} server {quote(name)} has no `{needed}`", "Add it.")
        self.require_opt_in(f"workflow_mcp_servers.{transport}", f"an MCP server over {transport}", server)
        env, headers = ({k: v.text() for k, v in server[key].mapping().items()} for key in ("env", "headers"))
        return McpServer(
            name,
            cast(Literal["stdio", "sse", "http"], transport),
            server["command"].optional_text(),
            server["args"].texts(),
            env,
            server["url"].optional_text(),
            headers,
        )


# By type: the keys that an entry needs, and the others that it may have.
_INPUT_KEYS = {
    "task_queue_context": ((), ("exclude_current_task",)),
    "pr_list": ((), ("where",)),
    "pr_selection": ((), ("where",)),
    "issue_list": ((), ("exclude_selected_from",)),
}
_EFFECT_KEYS = {
    "new": (("mode", "workflow", "task"), ("issue_number", "issue", "base_branch", "worktree")),
    "from_pr": (("mode", "workflow", "task", "pr"), ("base_branch",)),
    "enqueue_task": (("mode",), ()),
    "comment_pr": (("pr", "body"), ()),
}


def read_inputs(entries: Node) -> tuple[dict[str, Any], ...]:
    check_unique((entry["as"] for entry in entries), "name")
    selections = []
    for entry in entries:
        if (source := entry["exclude_selected_from"]) and source.text() not in selections:
            raise source.error(
                f"no `issue_selection` above is named {source.describe()}", "Add one, or correct the name."
            )
        if entry["type"].text() == "issue_selection":
            selections.append(entry["as"].text())
    return tuple(
        _entry(each, SYSTEM_INPUT, *_INPUT_KEYS.get(each["type"].text(), ((), ()))) for each in entries
    )


def read_effects(entries: Node) -> tuple[dict[str, Any], ...]:
    check_unique((entry["type"] for entry in entries), "effect")
    for enabled in (each["worktree"]["enabled"] for each in entries):
        if not enabled.flag(True):
            raise enabled.error("a queued task always has a worktree", "Remove `enabled`.")
    kinds = ((each["type"].value == "enqueue_task" and each["mode"]) or each["type"] for each in entries)
    keys = (_EFFECT_KEYS.get(kind.text(), (("pr",), ())) for kind in kinds)
    return tuple(_entry(entry, EFFECT, *each) for entry, each in zip(entries, keys, strict=True))


def _entry(node: Node, shape: Any, needed: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, Any]:
    given, kind = node.mapping(), node["type"].text()
    for key in (key for key in needed if key not in given):
        raise node.error(f"this `{kind}` has no `{key}`", "Add it.")
    for key in sorted(given.keys() - {"type", "source", "as", *needed, *optional}):
        raise given[key].error(f"this `{kind}` cannot have `{key}`", "Remove it.")
    return dict(msgspec.to_builtins(convert(node, shape)))


def _parse_schema(text: str, file: str) -> dict[str, Any]:
    import json

    import jsonschema

    try:
        schema = json.loads(text)
    except json.JSONDecodeError as error:
        raise refusal(Place(file, error.lineno), f"invalid JSON: {error.msg}", "Correct it.") from None
    except (RecursionError, ValueError):
        raise refusal(
            Place(file), "the schema is nested too deep, or a number is huge", "Simplify it."
        ) from None
    if not isinstance(schema, dict):
        raise refusal(Place(file, 1), "a schema must be a JSON object", 'Start from {"type": "object"}.')
    for ref in _references(schema, file, 0):
        if not ref.startswith("#"):
            raise refusal(
                Place(file), f"the schema refers outside itself, to {quote(ref)}", "Copy that part in."
            )
    try:
        jsonschema.validators.validator_for(schema, jsonschema.Draft7Validator).check_schema(schema)
    except jsonschema.SchemaError as error:
        cause = f"invalid JSON Schema at {error.json_path}: {error.message}"
        raise refusal(Place(file), cause, "Correct that keyword.") from None
    return schema


def _references(value: Any, file: str, depth: int) -> Iterator[str]:
    if depth > NESTING:
        raise refusal(Place(file), f"the schema is nested over the limit of {NESTING} deep", "Flatten it.")
    if isinstance(value, dict):
        yield from (ref for key in ("$ref", "$dynamicRef") if isinstance(ref := value.get(key), str))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _references(item, file, depth + 1)
