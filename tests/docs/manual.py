"""Parsing of the README and the pages under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def find_code_blocks(page, *languages):
    return [code for language, code in _CODE_BLOCK.findall(page.read_text()) if language in languages]


def find_commands(page):
    """Return the lines of the shell blocks of `page`, without comments."""
    lines = "".join(find_code_blocks(page, "sh", "bash", "shell")).replace("\\\n", " ").splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def extract_prose(page):
    return _CODE_BLOCK.sub("", page.read_text())
