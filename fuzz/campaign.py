"""One target under atheris, in a process of its own. A find is saved, and the search goes on."""

import hashlib
import os
import signal
import time
import traceback
from pathlib import Path
from random import Random
from typing import NoReturn

import atheris

from fuzz.mutations import reshaped, reworded, stretched
from fuzz.targets import TARGETS

MAX_INPUT = 4096
MAX_SECONDS = 3  # of CPU for one input, with instrumentation; a busy machine does not add to it
STRETCH_SHARE = 0.25  # of the time
CHECKS = tuple(str(Path(__file__).with_name(name)) for name in ("traffic.py", "documents.py", "targets.py"))
FOUND = 3  # the exit status; any other but 0 means that the process crashed


class TooSlow(BaseException):
    """No `except Exception` in a parser may swallow it."""


def too_slow(*_: object) -> NoReturn:
    raise TooSlow(f"one input took over {MAX_SECONDS} s of CPU")


class Campaign:
    def __init__(self, name: str, folder: Path, seconds: float, runs: int | None) -> None:
        self.name, self.folder, self.seconds, self.most = name, folder, seconds, runs
        self.runs = self.accepted = 0
        self.stretching = 0.0
        self.finds: dict[object, str] = {}
        self.random = Random()

    def run(self) -> NoReturn:
        corpus = self.folder / "corpus"
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(TARGETS[self.name].seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        os.dup2(os.open(self.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
        signal.signal(signal.SIGPROF, too_slow)
        flags = [f"-max_len={MAX_INPUT}", f"-artifact_prefix={self.folder}/", "-timeout=300"]
        atheris.Setup([self.name, str(corpus), *flags], self.step, custom_mutator=self.mutate)
        atheris.Fuzz()
        raise AssertionError("atheris does not return")

    def mutate(self, data: bytes, most: int, _seed: int) -> bytes:
        target, random = TARGETS[self.name], self.random
        if random.random() < 0.3:  # or the corpus fills with ways to be refused at once
            data = random.choice(target.seeds)
        change = random.choice([reworded, reshaped if target.document else None, None])
        changed = change and change(data, random)
        return changed if changed and len(changed) <= most else atheris.Mutate(data, most)

    def step(self, data: bytes) -> None:
        self.attempt(data)
        now = time.process_time()
        if data and self.stretching < now * STRETCH_SHARE:
            self.attempt(stretched(data, self.random))
            self.stretching += time.process_time() - now
        if self.runs >= self.most if self.most else now >= self.seconds:
            row = f"{self.name:20}{self.runs:>12,}{self.accepted:>12,}{now:>8.1f}{len(self.finds):>7}"
            print(row, *self.finds.values(), sep="\n    ", flush=True)
            (self.folder / "runs").write_text(str(self.runs))
            os._exit(FOUND if self.finds else 0)

    def attempt(self, data: bytes) -> None:
        self.runs += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            try:
                self.accepted += TARGETS[self.name].accepts(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [f for f in frames if "/fumehood/" in f.filename or f.filename.startswith(CHECKS)][-1]
            if (kind := (type(error), last.filename, last.lineno)) not in self.finds:
                path = self.folder / f"find-{hashlib.sha256(data).hexdigest()[:8]}"
                path.write_bytes(data)
                place = f"{os.path.basename(last.filename)}:{last.lineno}"
                self.finds[kind] = f"{path}: {type(error).__name__} at {place}: {ascii(str(error))[:100]}"
