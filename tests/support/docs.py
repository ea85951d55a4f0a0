"""What the README and the pages under docs/ hold: commands, manifests, links and headings."""

import re
import shlex

from markdown_it import MarkdownIt
from typer.main import get_command

from setpoint_cli.main import app
from testkit.processes import ROOT

SUBCOMMANDS = get_command(app).commands


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.name
        self._tokens = MarkdownIt().enable("table").parse(path.read_text())
        self._inline = [child for token in self._tokens for child in token.children or ()]

    def blocks(self, language):
        return [token.content for token in self._tokens if token.type == "fence" and token.info == language]

    @property
    def commands(self):
        return [command for block in self.blocks("sh") for command in commands_in(block)]

    @property
    def code(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        targets = (token.attrs.get("href") or token.attrs.get("src") for token in self._inline)
        return list(filter(None, targets))

    @property
    def anchors(self):
        headings = (self._tokens[i + 1] for i, each in enumerate(self._tokens) if each.type == "heading_open")
        return {re.sub(r"[^\w -]", "", each.content.lower()).replace(" ", "-") for each in headings}


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))]


def commands_in(script):
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in re.sub(r"\\\n\s*", "", script).splitlines())
    return list(filter(None, lines))


def programs_in(command):
    """The words of each program in a pipeline or a list, without the variables set before it."""
    parts = re.split(r" (?:&&|\|) ", command.removesuffix(" &"))
    return [shlex.split(re.sub(r"^([A-Z_]+=\S+ )+", "", part)) for part in parts]


def parse_setpoint(arguments):
    """Raises if `setpoint ARGUMENTS` would be refused for its flags. Runs nothing."""
    name, *rest = arguments
    return SUBCOMMANDS[name].make_context(name, rest).params
