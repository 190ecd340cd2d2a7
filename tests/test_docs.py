"""What the docs show is what the product has."""

import re
import shlex
from collections import Counter

import pytest
from helpers import ROOT

from robustgap.__main__ import VERBS
from robustgap.config.conf_files import known_keys
from robustgap.config.overrides import parse_command_line

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def listed_files():
    text = "".join(page.read_text() for page in PAGES)
    return dict(re.findall(r"^`(mine/\S+)`:\n\n```\w+\n(.*?)```", text, re.MULTILINE | re.DOTALL))


def test_the_listed_parts_are_the_tested_example():
    example = ROOT / "examples/plugins"
    files = [*example.glob("*.py"), *example.glob("*/*.yaml")]
    assert len(files) == 11
    for file in files:
        assert listed_files()[f"mine/{file.relative_to(example)}"] == file.read_text()


def test_commands_use_verbs_keys_and_options_that_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in listed_files().items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"^ *(?:python -m robustgap\.|robustgap )(\w+ \S*[=-].*)", text, re.M)
    assert len(commands) > 30
    for command in commands:
        verb, *args = shlex.split(command, comments=True)
        assert verb in VERBS, command
        keys = {override.root for override in parse_command_line(args).overrides}
        assert keys <= known_keys() | {"hydra"}, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")([^)"]+)', page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_package_keeps_the_rules_of_its_layout():
    files = [path for path in ROOT.glob("robustgap/**/*.py") if path.name != "__init__.py"]
    assert [name for name, n in Counter(path.name for path in files).items() if n > 1] == []
    hydra = re.compile(r"^ *(from|import) (hydra|omegaconf)", re.MULTILINE)
    assert [path.name for path in files if hydra.search(path.read_text())] == ["compose.py"]
