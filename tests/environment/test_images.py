"""References, local images, and the store."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fumehood
from fumehood import Store
from fumehood.environment import layers
from fumehood.environment.images import documents, ensure, records, references
from fumehood.errors import DeniedError, FumehoodError, PolicyError
from tests.support import images
from tests.support.images import ARCHITECTURE, build
from tests.support.registry import add_document, add_index, layers_of, skopeo_copy

DIGEST = "sha256:" + "a" * 64


@pytest.fixture
def state(fumehood_home):
    return str(fumehood_home)


@pytest.fixture
def layout(tmp_path):
    return tmp_path / "layout"


def hello(state, reference):
    return Path(layers.path(state, ensure(state, reference).layers[0]), "hello").read_text()


def refused(state, reference):
    with pytest.raises(FumehoodError) as caught:
        ensure(state, reference)
    assert caught.value.remedy and caught.value.message.isprintable()
    return f"{caught.value.message}; {caught.value.remedy}"


def policy_for(layout):
    return fumehood.Policy.from_dict({"environment": {"image": f"oci:{layout}"}})


def blob(layout, digest):
    return layout / "blobs" / digest.replace(":", "/")


def test_names_follow_dockers_rules():
    for short, full in {
        "python": "docker.io/library/python:latest",
        "python:3.12-slim": "docker.io/library/python:3.12-slim",
        "index.docker.io/python": "docker.io/library/python:latest",
        "team/a__b.c--d": "docker.io/team/a__b.c--d:latest",
        "localhost:5000": "docker.io/library/localhost:5000",
        "localhost/app": "localhost/app:latest",
        "Host/app": "host/app:latest",
        "[::1]:5000/a/b:V_1": "[::1]:5000/a/b:V_1",
        f"r.example/app:1@{DIGEST}": f"r.example/app@{DIGEST}",
        f"oci:/none/../x/:a:b@{DIGEST}": f"oci:/x:a:b@{DIGEST}",
    }.items():
        assert str(references.parse(short)) == full
    for bad in (
        *("", "Python", "a:", "a:-1", "a//b", "a/../b", "a b", "a\n", "./dir", "oci:", "a@sha256:1", "a@", 7),
        *("r.example:99999/a", "r.example/a?x", "a" * 300, DIGEST, "https://u:secret@h/a", "u:secret@h.io/a"),
    ):
        with pytest.raises(PolicyError) as caught:
            references.parse(bad)
        assert "secret" not in str(caught.value)


def test_a_folder_gives_its_settings_and_is_read_again_when_its_index_changes(state, layout):
    settings = {"Env": ["A=b=c", "BARE", "E="], "WorkingDir": "/app", "User": "1:2"}
    digest = build(layout, {"hello": "one"}, config=settings, tag="v1")
    base = ensure(state, f"oci:{layout}")
    assert (base.digest, base.env, base.workdir, base.user) == (digest, {"A": "b=c", "E": ""}, "/app", "1:2")
    assert ensure(state, pinned := f"oci:{layout}:v1@{digest}").layers == base.layers
    build(layout, {"hello": "two"}, tag="v1", compression="zstd")
    assert hello(state, f"oci:{layout}") == "two"
    assert "it has changed" in refused(state, pinned)
    build(layout, tag="empty")
    assert "its tags are: v1, empty" in refused(state, f"oci:{layout}")
    assert "no tag v2" in refused(state, f"oci:{layout}:v2")
    assert os.listdir(layers.path(state, ensure(state, f"oci:{layout}:empty").layers[0])) == []
    shutil.rmtree(layout)
    assert "No such file" in refused(state, f"oci:{layout}")


def test_a_cached_image_loads_no_pulling_code(state, layout):
    build(layout, {"hello": "one"})
    ensure(state, f"oci:{layout}")
    program = "import sys, fumehood.environment.images as i; i.ensure(*sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", program, state, f"oci:{layout}"], text=True
    ).split()
    assert not [name for name in loaded if name.endswith(("pulling", "unpack", "urllib3", "tarfile"))]


def test_skopeos_archives_are_read_plain_and_compressed(need, state, layout, tmp_path):
    need("skopeo")
    build(layout, {"hello": "one"}, {"hello": "two"}, {"hello": "one"})
    for form, other in [("oci-archive", "docker-archive"), ("docker-archive", "oci-archive")]:
        skopeo_copy(tmp_path, f"oci:{layout}:latest", f"{form}:{(file := tmp_path / form)}:app:1")
        assert hello(state, f"{form}:{file}:app:1") == "one"
        assert f"write {form}:FILE" in refused(state, f"{other}:{file}")
        plain = file.read_bytes()
        for compression in ("gzip", "zstd"):
            file.write_bytes(packed := images.compress(plain, compression))
            assert hello(state, f"{form}:{file}") == "one"
            file.write_bytes(packed[: len(packed) // 2])
            assert "cannot be decompressed" in refused(state, f"{form}:{file}")
    assert "write oci:DIR" in refused(state, f"oci-archive:{layout}")
    assert "is a file" in refused(state, f"oci:{file}")


def saved(file, names, files, is_new=False, layer=images.tar({"hello": "saved"})):  # noqa: B008
    rootfs = {"type": "layers", "diff_ids": [images.digest(layer)] * len(names)}
    config = json.dumps(
        {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs, "config": None}
    ).encode()
    name = ("blobs/sha256/{}" if is_new else "{}.json").format(images.digest(config)[7:])
    manifest = json.dumps([{"Config": name, "RepoTags": None, "Layers": names}])
    file.write_bytes(images.tar({"a/layer.tar": layer, name: config, "./manifest.json": manifest, **files}))
    return f"docker-archive:{file}"


def test_both_layouts_of_docker_save_are_read_and_no_name_leads_out(state, tmp_path):
    file, layer = tmp_path / "saved.tar", images.tar({"hello": "saved"})
    (outside := tmp_path / "outside.tar").write_bytes(layer)
    old = saved(file, ["a/layer.tar", "b/layer.tar"], {"b/layer.tar": images.symlink("../a/layer.tar")})
    assert hello(state, old) == "saved"
    name = "blobs/" + images.digest(packed := gzip.compress(layer)).replace(":", "/")
    assert hello(state, saved(file, [name], {name: packed}, is_new=True)) == "saved"
    for names, files, words in [
        ([name], {name: layer}, "not match its digest"),
        (["b"], {"b": images.tar({"hello": "other"})}, "diff ID"),  # it claims the image that is cached
        ([str(outside)], {}, "outside the archive"),
        (["../outside.tar"], {}, "outside the archive"),
        (["b"], {"b": images.symlink(str(outside))}, "outside the archive"),
        (["b"], {"b": images.hardlink("../outside.tar")}, "outside the archive"),
        (["b"], {"b": images.symlink("b")}, "is missing"),
        (["b"], {"b" * 20_000: ""}, "headers are too large"),
    ]:
        assert words in refused(state, saved(tmp_path / "bad.tar", names, files))
    for junk in (b"", b"junk" * 500, file.read_bytes()[:2000]):
        file.write_bytes(junk)
        assert "tar archive" in refused(state, f"docker-archive:{file}")


def test_every_blob_of_a_folder_is_checked_even_if_the_image_is_cached(state, layout, tmp_path):
    build(layout, {"hello": "one"})
    ensure(state, f"oci:{layout}")
    copy = shutil.copytree(layout, tmp_path / "copy")
    for file in list((copy / "blobs/sha256").iterdir()):
        data = file.read_bytes()
        for wrong in (data[:-1] + b"!", data + b" "):
            file.write_bytes(wrong)
            assert "does not match" in refused(state, f"oci:{copy}")
        file.unlink()
        file.symlink_to(layout / file.relative_to(copy))
        assert "symbolic link" in refused(state, f"oci:{copy}")
        file.unlink()
        os.mkfifo(file)
        assert "not a plain file" in refused(state, f"oci:{copy}")
        file.unlink()
        file.write_bytes(data)
    (copy / "blobs").rename(tmp_path / "blobs")
    (copy / "blobs").symlink_to("../blobs")
    assert "symbolic link" in refused(state, f"oci:{copy}")


def test_a_link_in_the_workspace_cannot_choose_the_image(state, layout, workspace, tmp_path):
    images.busybox(layout)
    (workspace / "image").symlink_to(layout)
    (tmp_path / "mine").symlink_to(layout)
    (tmp_path / "through").symlink_to(workspace / "image")
    assert ensure(state, f"oci:{tmp_path}/mine", writable=[str(workspace)])
    for path in (workspace / "image", tmp_path / "through"):
        with pytest.raises(DeniedError, match="a link that a sandbox could have made"):
            fumehood.run(["true"], policy_for(path), workspace=workspace)


def test_an_index_gives_this_machines_image(state, layout, monkeypatch):
    monkeypatch.setattr(documents, "_variants", lambda: ["", "v2"])

    def entry(text, architecture=ARCHITECTURE, variant=None, **fields):
        platform = {"os": "linux", "architecture": architecture, "variant": variant}
        return build(layout, {"hello": text}, tag=text, architecture=architecture), {
            "platform": platform,
            **fields,
        }

    wrong = [
        entry("proof", annotations={"vnd.docker.reference.type": "attestation-manifest"}),
        entry("future", mediaType="application/x.future"),
        entry("other", "s390x"),
        entry("fast", variant="v99"),
    ]
    add_index(layout, "none", wrong)
    assert f"it has: linux/s390x, linux/{ARCHITECTURE}/v99;" in refused(state, f"oci:{layout}:none")
    assert "not built for this machine" in refused(state, f"oci:{layout}:other")
    add_index(layout, "variant", [*wrong, entry("v2", variant="v2")])
    assert hello(state, f"oci:{layout}:variant") == "v2"
    inner = add_index(layout, "all", [*wrong, entry("v2", variant="v2"), entry("plain"), entry("later")])
    for depth in range(4):
        inner = add_index(layout, f"depth{depth}", [(inner, {})])
    assert hello(state, f"oci:{layout}:depth2") == "plain"
    assert "one inside another" in refused(state, f"oci:{layout}:depth3")


def test_manifests_and_configurations_are_strictly_read(state, layout):
    manifest = json.loads(blob(layout, build(layout, {"hello": "one"})).read_text())
    [layer], config = manifest["layers"], json.loads(blob(layout, manifest["config"]["digest"]).read_text())

    def configured(data):
        data = data if isinstance(data, bytes) else json.dumps(config | data).encode()
        return {"config": images.add_blob(layout, data, "config.v1+json")}

    for change, words in [
        ({"layers": [layer | {"urls": ["https://elsewhere.invalid/x"]}]}, "foreign"),
        ({"layers": [layer | {"mediaType": "x+encrypted\x1b"}]}, "of the type"),
        ({"layers": [layer | {"digest": "sha256:../../index.json"}]}, "not valid"),
        ({"layers": [layer | {"digest": layer["digest"] + "\n"}]}, "not valid"),
        ({"layers": [layer | {"size": -1}]}, "not valid"),
        ({"layers": [layer | {"size": 1 << 40}]}, "more than 64 GiB"),
        ({"layers": [layer, layer]}, "has 2 layers"),
        ({"manifests": []}, "both as an index"),
        ({"config": manifest["config"] | {"mediaType": "application/x.chart"}}, "an artifact"),
        ({"config": manifest["config"] | {"size": 1}}, "stated size"),
        ({"config": manifest["config"] | {"size": 1 << 30}}, "more than 4 MiB"),
        (configured({"config": {"Env": "A=b"}}), "not valid"),
        (configured({"config": {"Env": ["A=\0"]}}), "NUL"),
        (configured({"config": {"User": "a\0"}}), "not valid"),
        (configured({"os": "windows"}), "not built for"),
        (configured({"rootfs": {"type": "layers", "diff_ids": [DIGEST]}}), "diff ID"),
        (configured(b'{"x":' + b"[" * 200_000), "not valid"),
        (configured(b'{"os":"\xff"}'), "not valid"),
    ]:
        add_document(layout, "bad", manifest | change)
        assert words in refused(state, f"oci:{layout}:bad")
    assert Store().images() == [] == layers.listed(state)


def test_the_command_pulls_lists_and_removes_while_a_sandbox_runs_on(cli, state, layout):
    name = images.busybox(layout, {"hello": "one"})
    [pulled] = json.loads(cli("image", "pull", "--json", name).stdout)
    assert (
        pulled["name"] == name
        and pulled["size"] > 100_000
        and pulled["digest"][:19] in cli("image", "ls").stdout
    )
    with fumehood.Sandbox(policy_for(layout)) as box:
        assert len(json.loads(cli("image", "rm", "--json", pulled["digest"][7:19]).stdout)) == 2
        assert Store().images() == [] and box.run(["cat", "/hello"]).stdout == "one"
    with pytest.raises(FumehoodError, match="no image"):
        Store().remove_image(name)
    Store().prune()
    assert layers.listed(state) == []


def test_prune_takes_unused_images_and_leftovers(state, layout):
    names = {tag: f"oci:{layout}:{tag}" for tag in ("old", "used", "torn")}
    digests = [build(layout, {"hello": tag}, tag=tag) for tag in names]
    for name in names.values():
        ensure(state, name)
        os.utime(records.path(state, name), (0, 0))
    kept = ensure(state, names["used"])
    Path(records.path(state, names["torn"])).write_text("{")
    os.mkdir(downloads := records.downloads(state))
    Path(downloads, f"{next(iter(layers_of(layout, digests[0])))}.part").touch()
    assert Store().prune_images() == [names["old"]]
    assert layers.listed(state) == list(kept.layers) and os.listdir(downloads) == []
    assert Store().prune_images("0s") == [names["used"]] and layers.listed(state) == []
