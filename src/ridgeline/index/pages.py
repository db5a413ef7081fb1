"""Reads a KernelIndex run page saved as text."""

import re
from datetime import date

from .bundle import Bundle
from .documents import MAX_YAML_CHARS, json_value, located

# Saved pages run each caption into its value. These name what the page's manifest only has digests for.
CAPTIONS = {
    "implementation": "implementation",
    "project": "project",
    "revision": "revision",
    "workload": "workload",
    "source": "source",
    "comparisonKey": "comparison key",
    "comparator": "definition comparator",
    "description": "description",
}
_HEADING = re.compile(r"(?:^|[\r\n])Canonical manifest[ \t]*(?:$|[\r\n])")


def is_page(content: str) -> bool:
    return len(content) <= MAX_YAML_CHARS and bool(_HEADING.search(content))


def read_page(bundle: Bundle, content: str) -> None:
    content = re.sub("(?m)^[ \xa0]+", "", content)  # browsers copy indentation as no-break spaces
    heading = _HEADING.search(content)
    start = content.find("{", heading.end()) if heading else -1
    if start < 0:
        raise ValueError('the page lacks its manifest; open "Show manifest" before saving it')
    with located("the page's manifest is not valid JSON"):
        triple, end = json_value(content, start)
    if _HEADING.search(content, end):
        raise ValueError("it holds several pages; give each as a file of its own")
    if bundle.skip_serving(triple):
        return

    lines = [line.strip() for line in content[:start].splitlines() if line.strip()]
    lines = lines[lines.index("Identity") :] if "Identity" in lines else lines
    page = {}
    for key, caption in CAPTIONS.items():
        values = (line.removeprefix(caption).strip() for line in lines if line.startswith(caption))
        if value := next(values, ""):
            page[key] = value[:500]
    if operation := re.search(r"All results for (.{1,200}?) ?→", content[end:]):
        page["operation"] = operation[1]
    if rank := re.search(r"Rank ([0-9]{1,9}) in its comparison group", content[:start]):
        page["rank"] = rank[1]
    run = bundle.add_triple(triple, page=page)

    for line in lines:
        if (printed := re.match("sha256:[0-9a-f]+", line)) and not run.startswith(printed[0]):
            raise ValueError(f"digest mismatch: the page prints {printed[0]}…, but its manifest gives {run}")
        if printed:
            break
    arrival = bundle.runs[run]
    arrival.partial = True
    if key_start := re.match("sha256:[0-9a-f]+", page.get("comparisonKey", "")):
        arrival.comparison_key = arrival.comparison_key or key_start[0]
    if published := re.search(r"Published ([0-9]{4}-[0-9]{2}-[0-9]{2})", content[end:]):
        with located("the date published"):
            arrival.published = f"{date.fromisoformat(published[1])}T00:00:00.000Z"
