"""Reads the text files of a zip archive from a stranger: python unzip.py ARCHIVE"""

import io
import sys
import zipfile
from pathlib import Path

import fumehood


@fumehood.isolate(timeout="5s", memory="64MiB")
def count_words(archive: bytes) -> dict[str, int]:
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        return {name: len(files.read(name).split()) for name in files.namelist()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        print(count_words(Path(sys.argv[1]).read_bytes()))
    except (fumehood.FumehoodError, OSError) as error:
        sys.exit(f"refused: {error}")
