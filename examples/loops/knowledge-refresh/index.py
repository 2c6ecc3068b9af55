import json
from pathlib import Path


def summarize(attempt):
    heading, *passages = Path(attempt.item["path"]).read_text("utf-8-sig").strip().split("\n\n")
    return {"title": heading.lstrip("# "), "passages": passages, "digest": attempt.item["digest"]}


def quotes_its_source(attempt):
    source = Path(attempt.item["path"]).read_text("utf-8-sig")
    return all(passage in source for passage in attempt.output["passages"])


def swap_in(attempt):
    entry = Path(attempt.workspace, "index", attempt.item["name"]).with_suffix(".json")
    entry.parent.mkdir(parents=True, exist_ok=True)
    draft = entry.with_suffix(".tmp")
    draft.write_text(json.dumps(attempt.output))
    draft.replace(entry)
