"""`environment.dockerfile`: Docker's reading of the file, and what the file cannot make Fumehood do."""

import bz2
import gzip
import lzma
import os
import shlex
import subprocess

import images
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fumehood
from fumehood import DeniedError, Policy, PolicyError, SetupError
from fumehood.api.environments import resolve
from fumehood.api.setup.dockerfiles import ignored_by
from fumehood.api.starting import LaunchSpec
from fumehood.environment.base import Base
from fumehood.environment.dockerfile import words
from fumehood.environment.dockerfile.stages import Stages
from fumehood.environment.dockerfile.syntax import parse
from fumehood.environment.dockerfile.translation import translate
from fumehood.environment.steps import modes
from fumehood.environment.steps.patterns import Ignored

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def read(text, args=None, target=None):
    content = text if isinstance(text, bytes) else text.encode()
    stages = Stages(parse(content, "Dockerfile"), "Dockerfile", args or {}, target)
    bases = {name: Base(("x",), env={"IMAGE": "its"}) for name in (*stages.images, "scratch")}
    return translate(stages, bases, {})[stages.target]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            r"""$A ${A}_x $A_x '$A' "$A" \$A $ "a\"b\c" a\ b""",
            r'foobarbaz foobarbaz_x  $A foobarbaz $A $ a"b\c a b',
        ),
        ("${N:-d} ${E:-d} ${E-d} ${A:+y} ${E:+y} ${E+y} ${N:-${N:-$A}}", "d d  y  y foobarbaz"),
        (
            "${A#f*b} ${A##f*b} ${A%b*} ${A%%b*} ${A/ba/fo} ${A//ba/fo}",
            "arbaz az foobar foo fooforbaz fooforfoz",
        ),
    ],
)
def test_substitution_is_dockers(text, expected):
    assert words.expand(text, {"A": "foobarbaz", "E": ""}) == expected


@seeded
@given(st.text("aé \t\n$\\'\"{}#="))
def test_quoted_text_stays_as_it_is(text):
    assert words.split(quoted := shlex.quote(text)) == [quoted] and words.expand(quoted, {}) == text


PIECES = ["\nRUN ", "\nCOPY ", "\nADD ", "\nENV ", "\nARG ", "\nFROM ", "\nWORKDIR ", "\nUSER ", "\nSHELL "]
PIECES += ["--mount=", "--from=", "--chmod=", "target=", "<<", "\nA\n", "${", '["a"]', "[]", " AS ", "\\\n"]


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from([*PIECES, *"A0 =$}'\"\\#%/*:-?,\t\r\x0c\x1c\xa0é"]), max_size=14))
def test_any_file_is_read_or_refused_with_a_remedy(pieces):
    try:
        read("FROM a\nENV A=b" + "".join(pieces))
    except PolicyError as error:
        assert error.message.startswith("Dockerfile:") and error.message.isprintable() and error.remedy


FILE = """\
# syntax=docker/dockerfile:1
ARG TAG=1 LATER=outer
FROM unused AS other
ONBUILD RUN never
from a:$TAG as Main
ARG LATER GIVEN=default UNSET
ENV A=1 B="two words" \\
    # a comment

    C=$IMAGE$TAG
ENV A=2 D=$A
ENV OLD the $B
ARG A=shadowed
WORKDIR /x
WORKDIR ../$A
RUN echo $A \\
  "# kept"
RUN ["echo", "$A"]
SHELL ["bash", "-ec"]
RUN <<-EOF
\techo $((1 << 2))
\tEOF
RUN cat << 'A' <<B > out
# text
A
B
LABEL a=b
CMD ["serve"]
"""


@pytest.mark.parametrize("content", [FILE, "\ufeff" + FILE.replace("\n", "\r\n"), FILE.rstrip()])
def test_a_file_is_read_as_docker_reads_it(content):
    stage = read(content, {"GIVEN": "yes", "UNDECLARED": "no"})
    assert list(stage.stages.images) == ["a:1"] and stage.stages.unused_args() == ["UNDECLARED"]
    env = {"IMAGE": "its", "A": "2", "B": "two words", "C": "its", "D": "1", "OLD": "the two words"}
    assert stage.env == env | {"PATH": stage.env["PATH"]} and stage.workdir == "/2"
    assert stage.steps[-1].env == stage.env | {"LATER": "outer", "GIVEN": "yes"}
    assert [step.argv for step in stage.steps[2:]] == [
        ("/bin/sh", "-c", 'echo $A   "# kept"'),
        ("echo", "$A"),
        ("bash", "-ec", "echo $((1 << 2))\n"),
        ("bash", "-ec", "cat << 'A' <<B > out\n# text\nA\nB"),
    ]
    assert stage.notes() == ["Dockerfile:28: CMD is not used: a sandbox runs the command that you give it."]


def test_the_escape_directive():
    assert read("# escape=`\nFROM a\nENV A=c:\\x `\n B=`$A").env.items() >= {"A": "c:\\x", "B": "$A"}.items()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ONBUILD RUN x", "ONBUILD: it is not supported"),
        ("RUNN x", "no such instruction"),
        ("RUN --mount=type=secret,id=a x", "type=secret"),
        ("RUN --mount=type=ssh x", "type=ssh"),
        ("RUN --network=host x", "--network=host"),
        ("RUN --security=insecure x", "--security"),
        ("RUN <<EOF", "does not end"),
        ("ADD ${U:-https://a.test/x} /", "URL"),
        ("COPY --from=1 a b", "not an earlier stage"),
        ("COPY --chmod=9 a b", "not a mode"),
        ("COPY a", "needs a source"),
        ("ENV A=b c", "not NAME=value"),
        ("ENV A='b", "not closed"),
        ("ENV A=${B:?needed}", "B: needed"),
        ("ENV A=" + "${B:-" * 40, "nested"),
        ("ENV A=" + "$PATH" * 3000, "128KiB"),
        ("SHELL bash -c", "JSON"),
        ("FROM --platform=linux/s390x a", "not this machine's"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_honoured_is_refused_by_name_and_line(line, words):
    with pytest.raises(PolicyError, match=f"^Dockerfile:2: .*{words}"):
        read(f"FROM a\n{line}\n")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"# syntax=a.test/frontend\nFROM a", "is not supported"),
        ("FROM a".encode("utf-16"), "not UTF-8"),
        (b"RUN a", "before the first FROM"),
        (b"", "no FROM"),
        (b"FROM a\nARG A=" + b"a" * 99999 + b"\nCOPY " + b"x$A " * 200 + b"/", "16MiB"),
        (b"FROM a\n" * 2001, "2000 instructions"),
        (b" " * (2 << 20), "1MiB"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read(content, words):
    with pytest.raises(PolicyError, match=words):
        read(content)


def test_dockerignore_patterns():
    ignored = Ignored(["# a", "*/temp*", "**/*.go", "/top/", "*.md", "!README*.md", "x[0-9]?", "!top/keep\r"])
    assert all(path in ignored for path in ("a/temp1/b", "c.go", "a/b/c.go", "top/a", "A.md", "x1y"))
    assert not any(
        path in ignored for path in ("temp", "a/b/temp", "a/A.md", "README.md", "top/keep/a", "# a")
    )


def test_symbolic_modes_are_chmods(tmp_path):
    (file := tmp_path / "file").touch()
    for text in ("a+x", "u=rwX,go=rX", "go-r+w", "u+x,a+X", "0640", "ug=,o+w"):
        file.chmod(0o644)
        subprocess.run(["chmod", text, file], check=True)
        assert modes.changed(0o100644, modes.checked(text)) == file.stat().st_mode & 0o777


@pytest.fixture
def image(tmp_path, outside):
    links = {"lib": images.symlink("usr/lib"), "usr/lib/old": "", "out": images.symlink(str(outside))}
    return images.busybox(tmp_path / "image", links, compression=None)


@pytest.fixture
def project(workspace, image):
    def make(text, files=(), environment=(), **sections):
        for name, content in {"Dockerfile": text.replace("IMAGE", image), **dict(files)}.items():
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        keys = {"dockerfile": "Dockerfile", "allow_images": [image], **dict(environment)}
        return Policy.from_dict({"environment": keys, **sections})

    return make


STAGES = """\
FROM IMAGE AS build
ARG WORD HOST
COPY tool.sh /tmp/
RUN --mount=type=cache,target=/cache --mount=source=src/a.txt,target=/bound --mount=type=tmpfs,target=/t \\
    mkdir /made && sh /tmp/tool.sh > /made/word && cat /bound > /made/bound \\
    && touch /t/gone /cache/c && rm /bin/vi

FROM scratch AS files
COPY --from=build /made /
COPY --chmod=755 <<EOF /script
#!/bin/sh
echo "\\$0" $PATH
EOF

FROM build
WORKDIR /app
COPY --from=files / got/
COPY --chown=nobody:nogroup src ./
COPY src/*.txt none* /lib/
COPY src/a.txt /out/canary
COPY --parents src/./sub parents/
ADD *.tar* plain.gz unpacked/
USER nobody
ENV SET=yes
RUN <<EOF
#!/bin/sh -e
id -un > who
EOF
EXPOSE 80
"""


def test_a_real_build(project, workspace, outside, monkeypatch):
    monkeypatch.setenv("HOST", "the host's")
    files = {
        "tool.sh": "echo $WORD$HOST",
        **{f"src/{name}": name for name in ("a.txt", "b.log", "keep.log", "sub/c")},
        "src/.env": "API_TOKEN=canary\n",
        ".dockerignore": "\ufeff**/*.log\r\n!src/keep.log\r\n",
        "1.tar.gz": gzip.compress(images.tar({"d/gz": "", "d/link": images.symlink("gz")})),
        "2.tar.xz": lzma.compress(images.tar({"d/xz": ""})),
        "3.tar.bz2": bz2.compress(images.tar({"bz2": ""})),
        "plain.gz": gzip.compress(b"no archive"),
    }
    policy = project(STAGES, files, {"args": {"WORD": "hello"}})
    check = "echo $SET $WORD; id -un; cd /app; cat who got/word got/bound; echo; got/script; find . ! -type d"
    result = fumehood.run(f"{check} | sort; ls /lib/ /out/; ls /bound /t/gone /bin/vi", policy, workspace)
    lines = result.stdout.split()
    assert lines[:6] == ["yes", "nobody", "nobody", "hello", "a.txt", "got/script"] and "/usr/bin" in lines[6]
    found = "a.txt got/bound got/script got/word keep.log parents/sub/c sub/c unpacked/bz2 unpacked/d/gz"
    found += " unpacked/d/link unpacked/d/xz unpacked/plain.gz who"
    assert lines[7:] == [
        *(f"./{name}" for name in found.split()),
        "/lib/:",
        "a.txt",
        "old",
        "/out/:",
        "canary",
    ]
    assert result.stderr.count("No such file") == 3
    assert (outside / "canary").read_text() == "canary-content\n"  # the image's link stayed in the image
    assert "EXPOSE is not used" in str(result.warnings) and "secret: src/.env" in str(result.warnings)

    before = resolve(LaunchSpec(policy, workspace))
    (workspace / "src/b.log").write_text("ignored")
    (workspace / "Dockerfile").write_text("# moved down\n" + (workspace / "Dockerfile").read_text())
    assert resolve(LaunchSpec(policy, workspace)).layers == before.layers
    alone = policy.merged({"environment": {"dockerfile": str(workspace / "Dockerfile"), "target": "build"}})
    assert fumehood.run("cat /made/word; ls /app", alone).stdout == "hello\n"


def test_a_base_images_shell_is_used_and_its_onbuild_is_refused(project, workspace, tmp_path):
    shell = images.busybox(
        tmp_path / "shell", config={"Shell": ["/bin/env", "BY=its", "sh", "-c"]}, compression=None
    )
    images.build(tmp_path / "triggers", {"file": "copied"}, config={"OnBuild": ["COPY . /app"]})
    triggers = f"oci:{tmp_path}/triggers"
    allowed = {"allow_images": [shell, triggers]}
    text = f"FROM {shell} AS a\nFROM a\nRUN echo $BY > /by\nCOPY --from={triggers} file /"
    assert fumehood.run("cat /by /file", project(text, {}, allowed), workspace).stdout == "its\ncopied"
    with pytest.raises(PolicyError, match=r"Dockerfile:1.*has ONBUILD"):
        fumehood.Sandbox(project(f"FROM {triggers}", {}, allowed), workspace)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dockerignore_holds_however_it_was_saved(ending, encoding):
    ignored = ignored_by(f"a{ending}b{ending}".encode(encoding))
    assert [name in ignored for name in "abc"] == [True, True, False]


def test_the_file_reaches_nothing_outside_its_context(project, workspace, outside, image, fumehood_home):
    (workspace / "sub").mkdir()
    (workspace / "sub/link").symlink_to(outside)
    (workspace / "sub/up").symlink_to("../beside")
    files = {"beside": "canary", "sub/private": "canary", "sub/a": ""}
    for line, error, text in [
        ("COPY link/canary /", DeniedError, "leads out of the Dockerfile's context"),
        ("COPY up /", DeniedError, "leads out"),
        ("COPY ../beside /", PolicyError, "matches no file"),
        (f"COPY {outside}/canary /", PolicyError, "matches no file"),
        ("RUN --mount=source=private,target=/p cp /p /q", DeniedError, "is hidden"),
        (f"COPY {'a/' * 1500}* /", PolicyError, "folders deep"),
        ("COPY a /bin/busybox/x", SetupError, "where a folder must go"),
        ("RUN touch /ran\nRUN --network=host true", PolicyError, "Dockerfile:3"),
        (f"RUN touch /ran\nCOPY --from=oci:{outside} / /", DeniedError, "needs consent"),
    ]:
        policy = project(f"FROM IMAGE\n{line}", files, {"context": "sub"}, filesystem={"hide": ["private"]})
        with pytest.raises(error, match=text):
            fumehood.Sandbox(policy, workspace)
    assert not list(fumehood_home.glob("layers/*/*/files/ran"))
    with pytest.raises(DeniedError, match="outside the workspace"):
        fumehood.Sandbox(project("FROM IMAGE", {}, {"context": str(outside)}), workspace)
    policy = project("FROM IMAGE")
    os.replace(workspace / "sub/link", workspace / "Dockerfile")
    with pytest.raises(DeniedError, match="leads out of the workspace"):
        fumehood.Sandbox(policy, workspace)
