"""The text of a page that was saved as HTML, as a browser would copy it."""

import re
from html.parser import HTMLParser

_UNSEEN = {"script", "style", "template", "title"}
_INLINE = {"a", "b", "code", "em", "i", "small", "span", "strong", "time"}
_WEB_ARCHIVE = re.compile(r"From: <Saved by ")  # a browser's "Webpage, single file"


def is_html(content: str) -> bool:
    return bool(re.match(r"\s*<[!?A-Za-z]", content) or _WEB_ARCHIVE.match(content))


def visible_text(content: str) -> str:
    """Closed `<details>` count as open."""
    if _WEB_ARCHIVE.match(content):
        import email

        parts = email.message_from_string(content).walk()
        page = next((part for part in parts if part.get_content_type() == "text/html"), None)
        payload = page.get_payload(decode=True) if page else None
        content = payload.decode() if isinstance(payload, bytes) else ""
    parser = _Text()
    parser.feed(content)
    parser.close()
    return "".join(parser.pieces)


class _Text(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.open: set[str] = set()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.open.add(tag)
        self.pieces.append("" if tag in _INLINE else "\n")

    def handle_endtag(self, tag: str) -> None:
        self.open.discard(tag)
        self.pieces.append("" if tag in _INLINE else "\n")

    def handle_data(self, data: str) -> None:
        if not self.open & _UNSEEN:
            self.pieces.append(data if "pre" in self.open else re.sub(r"[ \t\r\n]+", " ", data))
