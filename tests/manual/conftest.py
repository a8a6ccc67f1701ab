"""Fixtures for more than one page."""

import os
import shutil
import sys

import pytest


@pytest.fixture
def scripted_agents(tmp_path_factory, monkeypatch):
    """Variables that lead to scripts named like agents and to fake keys, never to the developer's own."""
    home = tmp_path_factory.mktemp("home")
    (folder := home / ".local/bin").mkdir(parents=True)
    for name in ("claude", "codex", "gemini", "opencode", "helper"):
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> started\n')
        (folder / name).chmod(0o755)
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC", "CLAUDE", "OPENAI", "XDG_C"))]:
        monkeypatch.delenv(name)
    tools = filter(None, (sys.executable, *map(shutil.which, ("bash", "curl", "make", "python3"))))
    path = ":".join([str(folder), *dict.fromkeys(map(os.path.dirname, tools))])
    return {"HOME": str(home), "PATH": path, "ANTHROPIC_API_KEY": "fake-6Jd2", "OPENAI_API_KEY": "fake-3Rw9"}
