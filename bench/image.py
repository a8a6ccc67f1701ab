"""Images and snapshots, as an ordinary user, beside rootless runc and umoci.

The images are Debian, padded with files of 100 KB. runc has the settings of `runc spec --rootless`, which has
no network namespace and no writable layer, and a root that umoci has unpacked. A launch runs `true`, and so
does a fork, whose snapshot and end are counted too. Unpacking is timed without a flush of the disk, as umoci
makes none.
"""

import gzip
import hashlib
import json
import os
import shutil
import subprocess
import tarfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import fumehood
from bench.harness import TRUE, Comparison, burst, spawn, succeeded, timed
from bench.job import MAKEFILE, UNIT, UNITS
from fumehood.environment import layers
from fumehood.environment.unpack import Blob, unpack
from fumehood.evidence.state import state_folder

AS_ORDINARY_USER = True
SIZES = {"200 MB": 200 * 10**6, "2 GB": 2 * 10**9}
PADDING, CHANGED, FORKS, DATA = 100_000, 100, 100, 100  # bytes a file; files; forks; MiB

CHANGE = f"mkdir -p /srv/work; for n in $(seq {CHANGED}); do printf %4096s $$ > /srv/work/$n; done"
COMPILE = "make -sB && cc -O2 -pipe -o check test/check.c -L. -lunits && LD_LIBRARY_PATH=. ./check"
CHECK = "".join(f"int median_{unit}(int);\n" for unit in range(UNITS))
CHECK += f"int main(void) {{ return {' || '.join(f'median_{n}(50000) != 500' for n in range(UNITS))}; }}\n"


def prepare(folder):
    """Makes the images, as whoever has started the benchmarks."""
    from tests.support import images
    from tests.support.debian import debian_image

    shutil.copytree(debian_image("gcc", "libc6-dev", "make"), folder / "compiler")
    [base] = blobs_of(debian_image())
    plain = Path(base.path).read_bytes()
    compressed = gzip.compress(plain, 6)
    for title, size in SIZES.items():
        padding, diff_id = padding_layer(folder / "padding", max(0, size - len(plain)) // PADDING)
        images.assemble(layout(folder, title), [compressed, padding], [base.diff_id, diff_id])


def padding_layer(path, files):
    digest, content = hashlib.sha256(), b"padding\n" * (PADDING // 8)
    with gzip.open(path, "wb", 1) as out:
        for number in range(files):
            member = tarfile.TarInfo(f"opt/padding/{number // 100}/{number}")
            member.size = len(content)
            entry = member.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE)
            digest.update(entry)
            out.write(entry)
    return path.read_bytes(), f"sha256:{digest.hexdigest()}"


def layout(folder, title):
    return folder / title.replace(" ", "")


def blobs_of(image):
    def path(descriptor):
        return image / "blobs" / descriptor["digest"].replace(":", "/")

    manifest = json.loads(path(json.loads((image / "index.json").read_text())["manifests"][0]).read_text())
    diff_ids = json.loads(path(manifest["config"]).read_text())["rootfs"]["diff_ids"]
    return [Blob(str(path(one)), diff_id) for one, diff_id in zip(manifest["layers"], diff_ids, strict=True)]


def policy_of(image):
    return fumehood.Policy.from_dict({"environment": {"image": f"oci:{image}"}})


def umoci(image, root):
    spawn(["umoci", "raw", "unpack", "--rootless", "--image", f"{image}:latest", root])


def runc(image, workspace, command):
    """Returns the call that runs the command."""
    bundle = Path(f"{image}.bundle")
    bundle.mkdir()
    umoci(image, bundle / "rootfs")
    spawn(["runc", "spec", "--rootless"], cwd=bundle)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": command, "cwd": "/workspace"}
    config["root"]["readonly"] = False
    config["mounts"].append({"destination": "/workspace", "source": str(workspace), "options": ["rbind"]})
    (bundle / "config.json").write_text(json.dumps(config))
    names = count()
    return lambda: spawn(["runc", "--root", bundle / "state", "run", "-b", bundle, f"bench{next(names)}"])


def launch(policy, workspace, command=(TRUE,)):
    succeeded(fumehood.run(list(command), policy, workspace))


def unpacking(image, title):
    def ours():
        with layers.new(state_folder()) as draft:
            return timed(lambda: unpack(blobs_of(image), draft))

    def theirs():
        figure = timed(lambda: umoci(image, f"{image}.unpacked"))
        shutil.rmtree(f"{image}.unpacked")
        return figure

    contenders = {"fumehood": ours, "umoci": theirs}
    return Comparison(
        f"Unpack an image of {title}", contenders, {"umoci": 1}, 3, "ms", os.sync, warm_up=False
    )


def branching(policy, title):
    def change():
        succeeded(box.run(["sh", "-c", CHANGE]))

    def after_change(call):
        change()
        return timed(call)

    def fork():
        with box.fork() as other:
            succeeded(other.run([TRUE]))

    with fumehood.Sandbox(policy) as box:
        change()
        first = box.snapshot()
        baseline = partial(after_change, partial(launch, policy, None))
        for name, call in (
            ("Snapshot", box.snapshot),
            ("Restore", partial(box.restore, first)),
            ("Fork", fork),
        ):
            contenders = {"fumehood": partial(after_change, call), "a launch": baseline}
            yield Comparison(
                f"{name} after {CHANGED} changed files, {title}", contenders, {"a launch": 2}, 40, "ms"
            )


def forks_on_disk(policy):
    def written_since(moment):
        """Not the folder's growth, from which the clean-up of earlier rounds would be taken."""
        # find complains of each overlay's closed work folder, which is empty.
        find = ["find", state_folder(), "-newerct", f"@{moment:f}", "-printf", "%k\\n"]
        return sum(map(int, subprocess.run(find, capture_output=True).stdout.split())) / 1024

    def growth():
        with fumehood.Sandbox(policy) as box, ExitStack() as stack:
            succeeded(box.run(["sh", "-c", f"head -c {DATA}M /dev/urandom > /srv/data"]))
            snapshot = box.snapshot()
            time.sleep(0.1)  # files' times are coarse
            before = time.time()
            for _ in range(FORKS):
                fork = stack.enter_context(fumehood.Sandbox(policy, snapshot=snapshot))
                succeeded(fork.run(["sh", "-c", "tail -c 1M /srv/data > /dev/null"]))
            return written_since(before)

    contenders = {"fumehood": growth, "its data": lambda: DATA}
    title = f"Disk space of {FORKS} running forks of one snapshot"
    return Comparison(title, contenders, {"its data": 0.25}, rounds=1, unit="MiB", warm_up=False)


def compile_and_test(image, workspace):
    (workspace / "test").mkdir(parents=True)
    for unit in range(UNITS):
        (workspace / f"unit{unit}.c").write_text(UNIT.replace("NUMBER", str(unit)))
    (workspace / "Makefile").write_text(MAKEFILE)
    (workspace / "test/check.c").write_text(CHECK)
    job = ["/usr/bin/env", "-i", "PATH=/usr/bin:/bin", "/bin/sh", "-c", COMPILE]
    contenders = {
        "fumehood": partial(launch, policy_of(image), workspace, job),
        "runc": runc(image, workspace, job),
    }
    return Comparison("Compile and test in an image", contenders, {"runc": 1.05}, rounds=15)


def comparisons(folder):
    (workspace := folder / "workspace").mkdir()
    small = next(iter(SIZES))
    yield unpacking(layout(folder, small), small)
    run_runc = runc(layout(folder, small), workspace, [TRUE])  # its time does not depend on the root's size
    for title in SIZES:
        launch(policy := policy_of(layout(folder, title)), workspace)  # which unpacks it
        contenders = {
            "fumehood": partial(burst, partial(launch, policy, workspace)),
            "no image": partial(burst, partial(launch, None, workspace)),
            "runc": partial(burst, run_runc),
        }
        targets = {"no image": 1.3, "runc": 0.5}
        yield Comparison(f"A launch from a cached image of {title}", contenders, targets, 15, "ms")
        yield from branching(policy, title)
    yield compile_and_test(folder / "compiler", folder / "compile")
    yield forks_on_disk(policy)  # last, as the kernel is busy with their end for a while
