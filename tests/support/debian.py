"""A Debian image, made once into .tools from the mirror that this machine's apt uses."""

import subprocess
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


def debian_image(*packages: str) -> Path:
    """An OCI folder, with apt and those packages. Waits if `scripts/test` is still making it.

    Raises FileNotFoundError if it cannot be made here.
    """
    folder = PROJECT / ".tools" / "debian" / "-".join(("base", *sorted(packages)))
    if not (folder / "index.json").exists():
        script = [PROJECT / "scripts" / "debian-image", folder, *packages]
        if (made := subprocess.run(script, capture_output=True, text=True, check=False)).returncode:
            log = Path(f"{folder}.log")
            said = made.stderr + (log.read_text()[-2000:] if log.exists() else "")
            raise FileNotFoundError(f"a Debian image, which needs mmdebstrap and apt's lists: {said}")
    return folder
