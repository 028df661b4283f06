"""Every page, heading, command and option that the manual references exists."""

import re

import pytest
import typer
from docs.manual import PAGES, ROOT, extract_prose, find_commands

from edgefsl.cli.app import create_app

PROGRAM = typer.main.get_command(create_app())

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", extract_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages
def test_every_link_resolves(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", extract_prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in list_anchors(target), f"{file}#{anchor}"


@parametrize_pages
def test_every_command_and_its_options_exist(page):
    """Includes inline code, and the commands that only the slow tests run."""
    for line in find_commands(page) + re.findall(r"`([^`]+)`", extract_prose(page)):
        for invocation in re.findall(r"(?:^|/|-m )edgefsl ([a-z][^|&;]*)", line):
            command, arguments = PROGRAM, invocation.split()
            while arguments and hasattr(command, "commands"):
                assert arguments[0] in command.commands, line
                command = command.commands[arguments.pop(0)]
            options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
            assert set(re.findall(r"(?<![\w-])--[\w-]+", invocation)) <= options | {"--help"}, line


def test_the_reference_lists_every_command():
    table = "".join(line.split("|")[1] for line in (ROOT / "docs/cli.md").read_text().splitlines() if line[:1] == "|")
    names = [*PROGRAM.commands, *PROGRAM.commands["gallery"].commands]
    assert [name for name in names if not re.search(rf"[` ]{name}[` ]", table)] == []
