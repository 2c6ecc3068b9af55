"""What steps refer to, besides facets: schemas, pools, MCP servers, and system inputs and effects."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from taktio._project import Node, Place, convert, quote, read_json, refusal
from taktio.agents.schema import check_schema

from .facets import Facets
from .lookup import YAML
from .model import McpServer, PoolEntry
from .settings import Settings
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
class Resources(Facets):
    """Everything that the steps of one workflow, the `owner`, can name."""

    settings: Settings

    def require_opt_in(self, opt_in: str, what: str, at: Node) -> None:
        if opt_in not in self.settings.opt_ins:
            key, flag = opt_in.split(".")
            fix = f"If you trust this file, put `{key}: {{{flag}: true}}` in .takt/config.yaml."
            raise at.error(f"{what} in a workflow file is off by default", fix)

    def pool(self, name: Node) -> tuple[PoolEntry, ...]:
        pools = self.owner["facet_pools"].mapping()
        pool, facets = pools[name.among(pools, "`facet_pools`")], Facets(self.owner, self.lookup)
        if bool(uses := pool["uses"]) == bool(pool["candidates"]):
            raise pool.error("a pool needs either `uses` or `candidates`", "Write one of the two.")
        if uses:
            path = self.lookup.require("facet-pools", uses, YAML, "facet pool")
            pool = self.lookup.sources.check(self.lookup.sources.document(path), POOL_FILE)
            facets = Facets(pool, self.lookup.for_workflow(path))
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
        path = self.lookup.require("schemas", self.owner["schemas"][ref.text()] or ref, (".json",), "schema")
        self.lookup.sources.charge_text(self.lookup.sources.text(path), ref)
        if not isinstance(schema := read_json(path), dict):
            raise refusal(
                Place(str(path), 1), "a schema must be a JSON object", 'Start from {"type": "object"}.'
            )
        try:
            check_schema(schema)
        except (ValueError, RecursionError) as error:
            raise refusal(Place(str(path)), str(error), "Correct it.") from None
        return schema

    def mcp_servers(self, step: Node) -> tuple[McpServer, ...]:
        declared = self.owner["mcp_servers"].mapping()
        names = (name.among(declared, "the workflow's `mcp_servers`") for name in step["mcp"])
        servers = {name: declared[name] for name in names}
        servers |= step["mcp_servers"].mapping()
        return tuple(self._mcp_server(name, server) for name, server in servers.items())

    def _mcp_server(self, name: str, server: Node) -> McpServer:
        transport = server["type"].optional_text() or ("http" if server["url"] else "stdio")
        if not server[needed := "command" if transport == "stdio" else "url"]:
            raise server.error(f"the {transport} server {quote(name)} has no `{needed}`", "Add it.")
        self.require_opt_in(f"workflow_mcp_servers.{transport}", f"an MCP server over {transport}", server)
        return convert(server.having(name=name, transport=transport), McpServer)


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
