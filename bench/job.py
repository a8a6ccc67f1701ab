"""Real work: compile a C library file by file, then test it from Python."""

import shlex
import sys

import fumehood
from bench.harness import Comparison, spawn, succeeded

UNITS = 24

UNIT = """\
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

int median_NUMBER(int count) {
    int *values = malloc(count * sizeof *values);
    for (int i = 0; i < count; i++) values[i] = (i * 7919 + NUMBER) % 1000;
    qsort(values, count, sizeof *values, compare);
    int median = values[count / 2];
    free(values);
    return median;
}
"""

# -pipe: the sandbox's /tmp is in memory, and that must not count in its favour.
MAKEFILE = """\
CFLAGS = -O2 -fPIC -pipe
libunits.so: $(patsubst %.c,%.o,$(wildcard *.c))
\t$(CC) -shared -o $@ $^
"""

TEST = f"""\
import ctypes
import unittest


class Medians(unittest.TestCase):
    def test_each_unit(self):
        library = ctypes.CDLL("./libunits.so")
        for unit in range({UNITS}):
            values = sorted((i * 7919 + unit) % 1000 for i in range(50_000))
            self.assertEqual(library[f"median_{{unit}}"](50_000), values[25_000])
"""


def comparisons(folder):
    for unit in range(UNITS):
        (folder / f"unit{unit}.c").write_text(UNIT.replace("NUMBER", str(unit)))
    (folder / "Makefile").write_text(MAKEFILE)
    (folder / "test_units.py").write_text(TEST)

    # Full paths and one environment, so that both sides run the very same programs.
    script = f"make -sB CC=/usr/bin/cc && {shlex.quote(sys.executable)} -B -m unittest -q test_units"
    job = ["/usr/bin/env", "-i", "PATH=/usr/bin:/bin", "/bin/sh", "-c", script]
    contenders = {
        "fumehood": lambda: succeeded(fumehood.run(job, workspace=folder)),
        "bare": lambda: spawn(job, cwd=folder),
    }
    yield Comparison("Compile and test, in a fresh sandbox", contenders, "bare", rounds=20, target=1.05)
