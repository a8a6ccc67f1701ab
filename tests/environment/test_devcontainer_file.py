"""Reading a devcontainer.json: its syntax, its keys and its variables. No sandbox is started."""

import json
import os
import random
import shlex

import pytest

from fumehood import FumehoodError, Policy, PolicyError, UnsupportedError
from fumehood.environment.devcontainer import document, keys
from fumehood.environment.devcontainer.variables import Variables

HOST = {"TOKEN": "host-secret", "OTHER": "host-other"}
TRICKY = ["//", "/*", "*/", ",]", ",}", '"', "\\", "\n", "é", "${", "}", " ", "a", "${env:A}", "..", "/"]


def reading(workspace, data, ignore=(), **settings):
    policy = Policy.from_dict({"environment": {"devcontainer_ignore": list(ignore)}}).merged(settings)
    path = f"{workspace}/.devcontainer/devcontainer.json"
    variables = Variables(str(workspace), path, policy.env, HOST)
    return keys.Reading(data, path, str(workspace), policy.environment, variables).result(), variables


def any_value(rng, depth=0):
    match rng.randrange(6 if depth < 3 else 4):
        case 0 | 1:
            return "".join(rng.choices(TRICKY, k=rng.randrange(5)))
        case 2:
            return rng.choice([None, True, False, 0, 80, -1, 1.5, 10**30])
        case 3:
            return rng.choice(["\0", "\ud800", "\x1b[2J", "8000:80", "/w", "type=bind,src=/,dst=/x"])
        case 4:
            return [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    names = [*keys.BUILD, "A", "gpu", "a,b", "\x1b"]
    return {rng.choice(names): any_value(rng, depth + 1) for _ in range(rng.randrange(4))}


def with_comments(rng, value):
    def gap():
        return rng.choice(["", " ", "\r\n", '// "a, ]\n', '/* // " ,} \n*/', "/**/"])

    if not isinstance(value, list | dict):
        return gap() + json.dumps(value) + gap()
    if isinstance(value, list):
        items, ends = [with_comments(rng, one) for one in value], "[]"
    else:
        items, ends = [f"{with_comments(rng, k)}:{with_comments(rng, v)}" for k, v in value.items()], "{}"
    return gap() + ends[0] + ",".join(items) + rng.choice(["", "," * bool(items)]) + gap() + ends[1] + gap()


def test_comments_and_last_commas_never_change_the_data():
    rng = random.Random(1)
    for _ in range(500):
        data = {"a": any_value(rng), "b": any_value(rng)}
        assert document.parse(with_comments(rng, data).encode(rng.choice(["utf-8", "utf-8-sig"]))) == data


@pytest.mark.parametrize(
    "raw",
    [
        *(
            b"",
            b"[]",
            b"{,}",
            b'{"a":[,]}',
            b'{"a":1,,}',
            b"{} /* secret",
            b'{"secret',
            b'{"\xff":1}',
            b"{'a':1}",
        ),
        *(b"[" * 100_000, b"/*" + b"/ *" * 80_000, b'"\\' * 100_000, b", " * 100_000, b"{}" + b" " * 300_000),
    ],
    ids=lambda raw: repr(raw[:12]),
)
def test_bad_syntax_is_refused_and_not_quoted(raw):
    with pytest.raises(PolicyError) as caught:
        document.parse(raw)
    assert caught.value.remedy
    assert "secret" not in caught.value.message


def test_any_data_is_read_or_refused_in_safe_words(workspace):
    rng, read = random.Random(2), 0
    names = [*keys.HONOURED, "hostRequirements", "features", "\x1b]0;"]
    for _ in range(1500):
        data = {"image": "a"} | {name: any_value(rng) for name in rng.sample(names, 2)}
        try:
            found, variables = reading(workspace, data)
        except FumehoodError as error:
            assert error.remedy and (error.message + error.remedy).isprintable()
            continue
        read += 1
        assert "host-" not in repr((found, found.environment({}, variables)))
        assert all(
            path.startswith(str(workspace)) for path in (found.root.dockerfile, found.root.context) if path
        )
    assert read > 100


def test_the_usual_places_are_tried_in_order(workspace):
    top = str(workspace)
    with pytest.raises(PolicyError, match="has no"):
        document.find(top, True)
    for name in (
        ".devcontainer/a/devcontainer.json",
        ".devcontainer.json",
        ".devcontainer/devcontainer.json",
    ):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text("{}")
        assert document.find(top, True) == f"{top}/{name}"
    for name in document.USUAL:
        (workspace / name).unlink()
    (workspace / ".devcontainer/b").mkdir()
    (workspace / ".devcontainer/b/devcontainer.json").write_text("{}")
    with pytest.raises(PolicyError, match="has 2 devcontainer files"):
        document.find(top, True)
    assert document.find(top, ".devcontainer/b") == f"{top}/.devcontainer/b/devcontainer.json"


def test_no_path_or_link_leads_out_of_the_workspace(workspace, outside):
    top = str(workspace)
    (own := outside / "devcontainer.json").write_text("{}")
    assert document.read(top, str(own)) == {}  # the user named it
    (workspace / ".devcontainer.json").symlink_to(own)
    (workspace / "link").symlink_to(outside)
    for name in (True, "link/devcontainer.json"):
        with pytest.raises(PolicyError, match="leads out"):
            document.read(top, document.find(top, name))
    os.mkfifo(workspace / "fifo")
    with pytest.raises(PolicyError, match="regular file"):
        document.read(top, f"{top}/fifo")
    for path in ("../..", str(outside), "../link/x", "${localWorkspaceFolder}/.."):
        for build in ({"dockerfile": path}, {"dockerfile": "Dockerfile", "context": path}):
            with pytest.raises(UnsupportedError, match="leads out"):
                reading(workspace, {"build": build})


def test_new_and_old_spellings_of_a_build_agree(workspace):
    rest = {"args": {"V": "${localEnv:V:3}", "UID": 1000}, "target": "dev"}
    new, _ = reading(workspace, {"build": {"dockerfile": "D", "context": "..", **rest}})
    old, _ = reading(workspace, {"dockerFile": "D", "context": "..", "build": rest})
    assert new == old
    assert (new.root.dockerfile, new.root.context) == (f"{workspace}/.devcontainer/D", str(workspace))
    assert (new.root.args, new.root.target) == ({"V": "3", "UID": "1000"}, "dev")
    assert reading(workspace, {"dockerFile": "../D"})[0].root.context == f"{workspace}/.devcontainer"


def test_all_that_is_not_honoured_is_named_at_once_and_the_remedy_works(workspace):
    refused = {
        "features": {"a": {}},
        "mounts": ["a"],
        "runArgs": ["--privileged"],
        "privileged": True,
        "initializeCommand": "touch x",
        "dockerComposeFile": "a.yml",
        "postCreateComand": "true",
        "forwardPorts": ["db:5432"],
        "appPort": "8000:80",
        "workspaceMount": "source=/,target=/w,type=bind",
        "overrideCommand": False,
    }
    inner = {"build": {"options": ["--network=host"]}, "remoteEnv": {"A": "${localEnv:TOKEN}", "B": "b"}}
    data = {"image": "a", "customizations": {"vscode": {}}, "name": "n", "capAdd": [], **refused, **inner}
    with pytest.raises(UnsupportedError) as caught:
        reading(workspace, data)
    listed = shlex.split(caught.value.remedy.partition("--devcontainer-ignore")[2])[0]
    assert set(listed.split(",")) == {*refused, "build.options", "remoteEnv.A"}
    assert reading(workspace, data, [listed])[0].remote_env == {"B": "b"}


def test_variables_come_from_the_image_and_the_policy_and_never_from_the_host(workspace):
    data = {
        "image": "a",
        "containerEnv": {"A": "${localEnv:OTHER:x:y}", "T": "${env:TOKEN}", "S": "${localEnv:SET}", "N": 1},
        "remoteEnv": {"PATH": "${containerEnv:PATH}:${containerEnv:A}", "GONE": None, "SH": "${HOME}"},
    }
    env = {"pass": ["TOKEN"], "set": {"SET": "${localEnv:TOKEN}"}}
    found, variables = reading(workspace, data, env=env)
    assert found.environment({"PATH": "/bin", "GONE": "1"}, variables) == {
        "A": "x:y",
        "T": "host-secret",
        "S": "${localEnv:TOKEN}",
        "N": "1",
        "PATH": "/bin:x:y",
        "SH": "${HOME}",
    }
    assert found.environment({}, variables.without_passed())["T"] == ""
    for stored in ({"image": "${env:TOKEN}"}, {"onCreateCommand": ["echo", "${env:TOKEN}"]}):
        for given in (env, {"set": {"TOKEN": "stated"}}):
            with pytest.raises(UnsupportedError, match="may be a secret"):
                reading(workspace, {"image": "a", **stored}, env=given)


def test_variables_cannot_multiply_without_bound(workspace):
    data = {"image": "a", "containerEnv": {"A": "x" * 90_000}, "remoteEnv": {"B": "${containerEnv:A}" * 5000}}
    found, variables = reading(workspace, data)
    with pytest.raises(PolicyError, match=r"remoteEnv\.B is longer"):
        found.environment({}, variables)


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        ({"workspaceFolder": "/app/"}, ("/app", "")),
        ({"workspaceFolder": "/workspaces/other/api"}, ("/workspaces/other", "api")),
        (
            {"workspaceMount": "src=${localWorkspaceFolder},dst=/w,type=bind", "workspaceFolder": "/w/a"},
            ("/w", "a"),
        ),
    ],
)
def test_the_workspace_folder_is_split_into_a_place_and_a_subfolder(workspace, data, wanted):
    found, _ = reading(workspace, {"image": "a", **data})
    assert (found.mount, found.subfolder) == wanted


def test_ports_in_every_spelling(workspace):
    data = {
        "image": "a",
        "forwardPorts": [1.0, "localhost:2", "3"],
        "appPort": ["127.0.0.1:4:4", "5:5/tcp", 1],
    }
    assert reading(workspace, data)[0].ports == (1, 2, 3, 4, 5)
