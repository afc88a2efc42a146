"""The examples in README.md and docs/."""

import re
import shlex

from support import REPO

PAGES = {page.name: page.read_text() for page in [REPO / "README.md", *REPO.glob("docs/*.md")]}
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
COMMAND = re.compile(r"(?m)(?:^|&& |\| |' |\.venv/bin/)(?:kubectl )?afterpod (.*)")


def snippets(page):
    """The shell blocks of a page, and the code inside its sentences and tables."""
    shell = [code.replace("\\\n", "") for found, code in BLOCK.findall(page) if found == "sh"]
    prose = BLOCK.sub("", page).replace("\n", " ")
    return shell + [" ".join(code.split()) for code in re.findall("`(.+?)`", prose)]


def words_of(command):
    """Up to the first pipe, redirection or comment."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    return words[: next((at for at, word in enumerate(words) if word[0] in "&|<>;"), len(words))]
