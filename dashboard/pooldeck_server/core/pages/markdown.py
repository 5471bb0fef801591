from django.utils.safestring import SafeString, mark_safe
from markdown_it import MarkdownIt

# HTML stays text. An image is left as a link, or opening a page would tell its host who had.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")


def render_markdown(text: str) -> SafeString:
    return mark_safe(PARSER.render(text))
