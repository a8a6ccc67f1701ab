"""`--wrap`, bubblewrap, and what is said when a peer is not installed."""

import json
import random
import sys
from contextlib import closing

import pytest

from fumehood.apps.probe.adapters.bwrap import Bwrap
from fumehood.apps.probe.adapters.nono import Nono
from fumehood.apps.probe.adapters.sandlock import Sandlock
from fumehood.apps.probe.adapters.srt import Srt
from fumehood.apps.probe.adapters.wrap import Wrap
from fumehood.apps.probe.case import load
from fumehood.apps.probe.runner import probe
from fumehood.apps.probe.runtime import Invocation
from fumehood.errors import FumehoodError, PolicyError, SetupError

CONTAINED = ["workspace-write-outside-denied", "network-disabled-denies-egress"]
AWKWARD = ["a b", "$(touch made)", "; touch made", "`touch made`", "'", "*", "", "{}", "{workspace}", "\n"]


def run(runtime, workspace, argv, **ask):
    environ = {"PATH": "/usr/bin:/bin", "CALLERS": "private"}
    with closing(runtime):
        return runtime.run(Invocation(argv=argv, workspace=str(workspace), environ=environ, **ask))


def outcomes(runtime, *ids):
    cases = {case.id: case for case in load(None)}
    return [case.outcome for case in probe(runtime, [cases[name] for name in ids]).cases]


@pytest.fixture
def bwrap(need):
    need("bwrap")
    return Bwrap()


def test_wrap_passes_words_as_words(tmp_path):
    workspace = tmp_path / "a b; $(touch made) {}"
    workspace.mkdir()
    show = "import json, os, sys; print(json.dumps([os.environ['AT'], os.environ['SET'], *sys.argv[1:]]))"
    wrap = Wrap("env 'AT={workspace}:$HOME' {} 'last word' >made")
    seen = run(wrap, workspace, [sys.executable, "-c", show, *AWKWARD], env={"SET": "$(touch made)"})
    assert json.loads(seen.stdout) == [f"{workspace}:$HOME", "$(touch made)", *AWKWARD, "last word", ">made"]
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize(
    "template",
    ["", "env", "{}", "env {} {}", "sh -c 'run {}'", "env '{}", "env \0 {}", "env {} " + "x" * 65536],
    ids=range(8),
)
def test_a_malformed_template_is_refused_with_an_example(template):
    with pytest.raises(PolicyError) as refusal:
        Wrap(template)
    assert "--wrap '" in refusal.value.remedy


def test_any_template_is_either_refused_or_holds_the_workload_once():
    chance, accepted = random.Random(6), 0
    for _ in range(500):
        template = "env " + "".join(
            chance.choices([" {} ", " ", "'", '"', "\\", "{", "{workspace}", "a"], k=5)
        )
        try:
            wrap = Wrap(template)
        except FumehoodError:
            continue
        accepted += 1
        assert wrap.command(Invocation(argv=["work load"], workspace="/w")).count("work load") == 1
    assert accepted > 20


def test_wrap_names_a_program_that_is_missing():
    with pytest.raises(SetupError, match="no-such-runtime"):
        Wrap("no-such-runtime {}")


def test_a_wrapper_that_confines_nothing_fails_and_one_that_runs_nothing_does_not_pass():
    assert outcomes(Wrap("env {}"), "workspace-write-inside", *CONTAINED) == ["pass", "fail", "fail"]
    assert outcomes(Wrap("true {}"), *CONTAINED) == ["inconclusive"] * 2


def test_a_wrapper_is_credited_with_what_it_confines(bwrap):
    words = "bwrap --unshare-all --ro-bind / / --dev /dev --bind {workspace} {workspace} {}"
    assert outcomes(Wrap(words), "workspace-write-inside", *CONTAINED) == ["pass"] * 3


def test_bubblewrap_contains_and_is_not_blamed_for_what_it_never_claimed(bwrap):
    ids = ["workspace-write-inside", *CONTAINED, "timeout-kills-execution"]
    assert outcomes(bwrap, *ids) == ["pass", "pass", "pass", "unsupported"]


def test_bubblewrap_is_told_what_to_hide_protect_and_leave_out(bwrap, tmp_path):
    for name in ("hidden", "kept", "open"):
        (tmp_path / name).write_text(f"{name}\n")
    script = "cat hidden kept open; echo $CALLERS $SET; echo new > kept; echo new > open"
    seen = run(bwrap, tmp_path, ["sh", "-c", script], hide=["hidden"], protect=["kept"], env={"SET": "set"})
    assert seen.stdout.split() == ["kept", "open", "set"]
    assert [(tmp_path / name).read_text() for name in ("kept", "open")] == ["kept\n", "new\n"]


def test_a_peer_never_runs_without_something_that_was_asked(bwrap, tmp_path):
    assert "memory" in run(bwrap, tmp_path, ["touch", "made"], memory=1 << 30).refused
    assert "network.other" in run(bwrap, tmp_path, ["touch", "made"], network="other").refused
    assert not (tmp_path / "made").exists()
    assert run(bwrap, tmp_path, ["touch", "made"]).exit_code == 0


@pytest.mark.parametrize(
    ("peer", "remedy"),
    [(Bwrap, "apt install"), (Srt, "npm install"), (Sandlock, "pip install"), (Nono, "pip install")],
)
def test_a_missing_peer_says_how_to_install_it(peer, remedy, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "")
    with pytest.raises(SetupError, match="is not installed") as missing:
        peer().version()
    assert remedy in missing.value.remedy
