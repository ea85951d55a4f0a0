"""The commands in a container's shell script. What would need the shell to be run is refused, or marked."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from setpoint_operator.manifest import ManifestError

UNKNOWN = "\ue000"  # stands in a word for the $ of what only a running pod could tell
_SEQUENCES = ("program", "list", "pipeline", "redirected_statement")
_MOST_CHARACTERS = 16_384
_EXPANSION = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?)([-?])([^$`'\"\\}]*))?\})")


@dataclass
class Variables:
    values: dict[str, str] = field(default_factory=dict)
    is_whole: bool = True  # none comes from an object that isn't in the file

    def value(self, name: str) -> str:
        return self.values.get(name, UNKNOWN + name)


@dataclass(frozen=True)
class Command:
    words: list[str]
    exported: Mapping[str, str] = field(default_factory=dict)  # by the script, for it
    is_fallback: bool = False  # it runs only if another fails


def commands_in(script: str, variables: Variables, arguments: Sequence[str]) -> list[Command]:
    """In order. A loop or a condition is given as its first word."""
    if len(script) > _MOST_CHARACTERS:
        raise ManifestError(f"the container's script must have at most {_MOST_CHARACTERS:,} characters")
    # To the shell, a word goes on past an escaped line end. The parser would split it there.
    joined = re.sub(r"(?<=[^\s\\])\\\n(?=\S)", "", script)
    root = Parser(Language(tree_sitter_bash.language())).parse(joined.encode()).root_node
    if root.has_error:
        raise ManifestError("the container's script can't be read: it isn't valid shell")
    shell = _Shell(variables, arguments)
    try:
        return [command for each in _statements(root) if (command := shell.run(each))]
    except RecursionError:
        raise ManifestError("the container's script nests too deeply") from None


class _Shell:
    def __init__(self, variables: Variables, arguments: Sequence[str]) -> None:
        self._arguments = list(arguments)
        self._variables = Variables(dict(variables.values), variables.is_whole)
        self._exports = set(variables.values)
        self._assigned: dict[str, str] = {}

    def run(self, statement: Node) -> Command | None:
        operator = statement.prev_sibling.type if statement.prev_sibling else ""
        if statement.type == "command":
            parts = [each for each in statement.named_children if not each.type.endswith("_redirect")]
            if re.match(r"shift\b|set\s+--", _text(statement)):
                self._arguments = [UNKNOWN + "@"]
            own = dict(self._assignment(each) for each in parts if each.type == "variable_assignment")
            words = [word for each in parts[len(own) :] for word in self._words(each)]
            exported = {name: each for name, each in self._assigned.items() if name in self._exports}
            return Command(words, exported | own, operator == "||") if words else None
        is_plain = statement.type.startswith(("variable_assignment", "declaration_command"))
        if not is_plain and re.search(r"vllm\s+serve|api_server", text := _text(statement)):
            raise ManifestError(
                f"the container's script runs vLLM inside `{text.split()[0]}`; give it plainly"
            )
        is_sure = is_plain and operator != "||" and not _follows_a_test(statement)
        for node in _descendants(statement):
            if node.type == "variable_assignment":
                name, value = self._assignment(node)
                self._variables.values[name] = self._assigned[name] = value if is_sure else UNKNOWN + name
            if node.type == "variable_name" and _text(statement).startswith("export "):
                self._exports.add(_text(node))
        return None if is_plain else Command(_text(statement).split()[:1])

    def _assignment(self, node: Node) -> tuple[str, str]:
        name, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        is_plain = name and node.children[1].type == "="
        text = "".join(text for text, _ in self._pieces(value)) if value else ""
        return _text(name or node), text if is_plain else UNKNOWN + _text(name or node)

    def _words(self, node: Node) -> list[str]:
        if _text(node) in ('"$@"', '"${@}"'):
            return self._arguments
        words: list[str | None] = [None]
        for text, is_split in self._pieces(node):
            first, *others = re.split(r"\s+", text) if is_split else [text]
            if first or not is_split:
                words[-1] = (words[-1] or "") + first
            words += [each or None for each in others]
        return [each for each in words if each is not None]

    def _pieces(self, node: Node) -> Iterator[tuple[str, bool]]:
        """Each with whether the shell splits it into words."""
        text = _text(node)
        match node.type:
            case "command_name" | "concatenation":
                for child in node.children:
                    yield from self._pieces(child)
            case "string":
                yield from self._quoted(node)
            case "raw_string":
                yield text[1:-1], False
            case "word" | "number" | "$" | "==":
                yield re.sub(r"(?s)\\(.)", r"\1", text), False
            case _:
                yield self._expanded(text), True

    def _quoted(self, node: Node) -> Iterator[tuple[str, bool]]:
        def literal(start: int, end: int) -> tuple[str, bool]:
            text = (node.text or b"")[start - node.start_byte : end - node.start_byte].decode()
            return re.sub(r'\\([$`"\\])|\\\n', lambda escape: escape[1] or "", text), False

        at = node.start_byte + 1
        for child in node.named_children:
            if child.type != "string_content":
                start = child.end_byte - len((child.text or b"").lstrip())  # it may include the space before
                yield literal(at, start)
                yield self._expanded(_text(child).lstrip()), False
                at = child.end_byte
        yield literal(at, node.end_byte - 1)

    def _expanded(self, text: str) -> str:
        if not (use := _EXPANSION.fullmatch(text)):
            return UNKNOWN + "(...)"
        name, values = use[1] or use[2], self._variables.values
        is_unset = name not in values and self._variables.is_whole
        if use[4] == "-" and (is_unset or (use[3] and values.get(name) == "")):
            return use[5]
        return self._variables.value(name)


def _statements(root: Node) -> Iterator[Node]:
    unread = [root]
    while unread:
        if (node := unread.pop()).type in _SEQUENCES:
            unread += reversed(node.named_children)
        elif len(node.children_by_field_name("destination")) > 1:
            raise ManifestError("the container's script has arguments after a redirection; put it last")
        elif node.type != "comment" and not node.type.endswith("_redirect"):
            yield node


def _follows_a_test(statement: Node) -> bool:
    before = statement.prev_named_sibling
    is_listed = statement.parent and statement.parent.type == "list"
    return bool(is_listed and before and re.search(r"(^|&&\s*)(\[|test )", _text(before)))


def _descendants(node: Node) -> Iterator[Node]:
    yield node
    for child in node.named_children:
        yield from _descendants(child)


def _text(node: Node) -> str:
    return (node.text or b"").decode()
