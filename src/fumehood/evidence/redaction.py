"""Takes the values of environment variables out of a log's text."""

from collections.abc import Iterable, Iterator

from fumehood.errors import SetupError

MIN_LENGTH = 6  # shorter values (1, true, en_US) occur all over ordinary commands and paths
MAX_KEPT = 16  # values that are searched for one by one, which is fastest while they are few
MAX_VALUES = 200_000  # of about 200 bytes each, however long the value
GROWTH = 8  # from the length of one hashed prefix to the next


class Redactor:
    """The cost of a text does not grow with the number of values, and no value is ever forgotten.

    All but the first few are kept only as hashes, in a trie: each prefix's hash leads to the lengths that
    are worth trying next. A collision, of 64 keyed bits, could only redact too much.
    """

    def __init__(self) -> None:
        self._kept: set[str] = set()
        self._whole: set[int] = set()
        self._next: dict[int, int | set[int]] = {}  # a set only where there are several: it is large

    def __bool__(self) -> bool:
        return bool(self._kept)

    def add(self, values: Iterable[str]) -> None:
        for value in values:
            if len(value) < MIN_LENGTH or value in self._kept or hash(value) in self._whole:
                continue
            if len(self._kept) < MAX_KEPT:
                self._kept.add(value)
            elif len(self._whole) + MAX_KEPT < MAX_VALUES:
                self._index(value)
            else:
                raise SetupError(
                    f"this sandbox's commands have had {MAX_VALUES:,} different environment values, "
                    "which is as many as can be kept out of its audit log",
                    "start a new sandbox, or pass such values in a file or on standard input",
                )

    def scrub(self, text: str) -> str:
        """Spans are merged, so that overlapping values leave no remnant."""
        spans = list(self._indexed_spans(text)) if self._whole else []
        for value in self._kept:
            start = text.find(value)
            while start >= 0:
                spans.append((start, start + len(value)))
                start = text.find(value, start + len(value))
        pieces, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                pieces += [text[done:start], "[redacted]"]
            done = max(done, end)
        return "".join(pieces) + text[done:]

    def _index(self, value: str) -> None:
        self._whole.add(hash(value))
        length = MIN_LENGTH
        while length < len(value):
            prefix, length = hash(value[:length]), min(length * GROWTH, len(value))
            known = self._next.setdefault(prefix, length)
            if isinstance(known, set):
                known.add(length)
            elif known != length:
                self._next[prefix] = {known, length}

    def _indexed_spans(self, text: str) -> Iterator[tuple[int, int]]:
        whole, following = self._whole, self._next
        for start in range(len(text) - MIN_LENGTH + 1):
            if (prefix := hash(text[start : start + MIN_LENGTH])) not in following and prefix not in whole:
                continue
            lengths = [MIN_LENGTH]
            while lengths:
                end = start + (length := lengths.pop())
                if end > len(text):
                    continue
                if (prefix := hash(text[start:end])) in whole:
                    yield start, end
                more = following.get(prefix, ())
                lengths += (one for one in ((more,) if isinstance(more, int) else more) if one > length)
