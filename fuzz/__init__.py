"""Every parser under atheris. `targets.py` is the table; see docs/development.md."""
