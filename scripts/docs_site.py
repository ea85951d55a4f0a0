"""A MkDocs hook: the README is the site's home, and files of the repository that pages link to come along."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")


def _in_the_repository(page: Path, link: str) -> str:
    return (page.parent / link).resolve().relative_to(ROOT.resolve()).as_posix()


def _on_the_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _PAGES.get(path) or f"files/{path.lstrip('.')}.txt"  # so that a browser shows it


def on_files(files, config):
    for name, uri in _PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(ROOT / name)))
    pages = [Path(each.abs_src_path) for each in files.documentation_pages()]
    linked = {_in_the_repository(page, link) for page in pages for link in _LINK.findall(page.read_text())}
    for path in linked:
        if (uri := _on_the_site(path)).startswith("files/") and (ROOT / path).is_file():
            files.append(File.generated(config, uri, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown, page, **_):
    source = Path(page.file.abs_src_path)
    return _LINK.sub(lambda link: _on_the_site(_in_the_repository(source, link[0])), markdown)
