"""What the docs point to is there, and what they show is valid."""

import json
import re

import pytest

from setpoint_cli.options import vllm_flags
from setpoint_gateway.config import GatewayConfig
from setpoint_operator.manifest import parse_manifests
from testkit.processes import ROOT
from tests.support.docs import PAGES, SUBCOMMANDS, Page

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FOLDERS = (
    "benchmarks|charts|cli|crds|deploy|docs|engine|examples|gateway|operator|plugins|scripts|testkit|tests"
    "|tuner"
)


def flags_of(name):
    return {
        "--help",
        *(flag for each in SUBCOMMANDS[name].params for flag in each.opts + each.secondary_opts),
    }


@each_page
def test_links_lead_somewhere(page):
    def is_there(link):
        file, _, anchor = link.partition("#")
        path = page.path.parent / file if file else page.path
        return path.exists() and (not anchor or anchor in Page(path).anchors)

    assert [link for link in page.links if "://" not in link and not is_there(link)] == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert {f"docs/{page.name}" for page in pages} <= set(readme.links)


@each_page
def test_the_files_and_commands_that_the_text_names_exist(page):
    targets = re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())

    def exists(code):
        match code.split():
            case ["setpoint", name, *words]:
                return name in SUBCOMMANDS and {word for word in words if word[:2] == "--"} <= flags_of(name)
            case ["make", target, *_]:
                return target in targets
            case ["python", "-m", module, *_] if re.match(rf"({FOLDERS})\.", module):
                path = ROOT / module.replace(".", "/")
                return path.is_dir() or path.with_suffix(".py").exists()
            case [path] if re.fullmatch(rf"({FOLDERS})/[\w./-]*", path):
                return (ROOT / path).exists()
        return True

    assert [code for code in page.code if not exists(code)] == []


def test_the_manifests_and_settings_are_valid():
    manifests = [block for page in PAGES for block in page.blocks("yaml") if "kind: LLMDeployment" in block]
    assert manifests and all(parse_manifests(block.encode(), for_cluster=True) for block in manifests)
    settings = [block for page in PAGES for block in page.blocks("json") if "engines" in json.loads(block)]
    digest = re.compile("<[^>]*SHA-256[^>]*>")
    assert settings and all(GatewayConfig.model_validate_json(digest.sub("0" * 64, s)) for s in settings)


def test_the_vllm_page_sorts_flags_as_serve_does():
    def flags_in_table(heading):
        section = (ROOT / "docs/serve-flags.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
        return set(re.findall("`(--[a-z-]+[a-z])`", "".join(re.findall(r"(?m)^\|.*", section))))

    assert flags_in_table("Flags that carry over") - flags_of("serve") == {"--model"}
    assert flags_in_table("Flags that don't") <= vllm_flags.LACKING.keys()
    assert not flags_of("serve") & {*vllm_flags.LACKING, *vllm_flags.NEEDLESS}
