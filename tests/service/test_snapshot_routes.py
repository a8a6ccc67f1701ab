"""Snapshots and images over HTTP, under the ceiling."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import images
import msgspec
import pytest

import fumehood
from fumehood.apps.service.ceiling import Ceiling
from fumehood.apps.service.images import ClientImages
from fumehood.apps.service.refusal import Refusal
from fumehood.apps.service.snapshots import Served
from tests.support import registry
from tests.support.certificates import CA

SAMPLES = Path(__file__).parents[1] / "compatibility/samples"


def take(server, id, **body):
    return server.client.post(f"/v1/sandboxes/{id}/snapshots", json=body)


def test_snapshots_are_taken_used_bounded_and_outlast_the_server(service):
    options = "--mode", "ephemeral", "--max-snapshots", "2", "--max-storage", "1MiB"
    server = service(*options)
    post, box = server.client.post, server.sandbox(labels={"task": "7"})
    server.run("echo saved >file", box)
    snapshot = take(server, box).json()["id"]
    server.run("head -c 2000000 /dev/urandom >file", box)
    assert take(server, box).status_code == 413
    assert post(f"/v1/sandboxes/{box}/restore", json={"snapshot": snapshot}).status_code == 204
    fork = post(f"/v1/sandboxes/{box}/fork", json={"labels": {"try": "1"}}).json()
    assert fork["labels"] == {"task": "7", "try": "1"}
    assert server.run("cat file; echo other >file", fork["id"])["stdout"] == "saved\n"
    assert server.run("cat file", box)["stdout"] == "saved\n"
    second = take(server, box, keep=True).json()
    assert second["kept"] and take(server, box).status_code == 429
    with fumehood.Sandbox() as local:
        anothers = local.snapshot().id
    assert {one.id for one in fumehood.Store().snapshots()} == {snapshot, second["id"], anothers}
    for id in (anothers, snapshot[:-1], "../x"):
        assert post("/v1/sandboxes", json={"snapshot": id}).status_code == 404
        assert post(f"/v1/sandboxes/{box}/restore", json={"snapshot": id}).status_code == 404
        assert server.client.delete(f"/v1/snapshots/{id}").status_code == 404
    assert server.client.delete(f"/v1/snapshots/{second['id']}").status_code == 204
    again = service(*options)
    assert [one["id"] for one in again.client.get("/v1/snapshots").json()["snapshots"]] == [snapshot]
    assert again.run("cat file", sandbox={"snapshot": snapshot})["stdout"] == "saved\n"
    assert service().client.post("/v1/sandboxes", json={"snapshot": snapshot}).status_code == 403


def test_a_snapshot_brings_no_file_and_no_right_that_a_sandbox_would_lack(service, workspace):
    (workspace / "part").mkdir(), (workspace / "canary").write_text("canary")
    server = service()
    post, wide = server.client.post, server.sandbox()
    narrow = server.sandbox(hide=["canary"], mode="read-only", limits={"timeout": 30})
    server.run("cp canary /tmp/copy", wide)
    of_wide, of_narrow = (take(server, id).json()["id"] for id in (wide, narrow))
    assert (
        server.run("cat /tmp/copy", sandbox={"snapshot": of_wide, "mode": "read-only"})["stdout"] == "canary"
    )
    for asked in ({"hide": ["canary"]}, {"subfolder": "part"}, {"mode": "ephemeral"}):
        assert post("/v1/sandboxes", json={"snapshot": of_wide, **asked}).status_code == 403
    assert post(f"/v1/sandboxes/{narrow}/restore", json={"snapshot": of_wide}).status_code == 403
    assert post("/v1/sandboxes", json={"snapshot": of_narrow, "limits": {"timeout": "1m"}}).status_code == 403
    assert post(f"/v1/sandboxes/{wide}/fork", json={}).status_code == 422  # both would write the workspace
    fork = post(f"/v1/sandboxes/{narrow}/fork", json={}).json()["id"]
    for id in (narrow, fork, server.sandbox(snapshot=of_narrow)):
        assert server.run("cat canary /tmp/copy; touch new", id)["stdout"] == ""
    assert not (workspace / "new").exists()


def test_a_client_names_only_allowed_images_and_a_slow_one_holds_up_nothing(service, tmp_path, monkeypatch):
    (tmp_path / "ca").mkdir()
    registry.use_home(monkeypatch, tmp_path / "home", ca := CA(tmp_path / "ca"))
    local = images.busybox(tmp_path / "own", {"etc/mark": "the server's"})
    images.busybox(tmp_path / "other", {"etc/mark": "the client's"}, tag="latest")
    asked, released = threading.Event(), threading.Event()

    def stall(request):
        return "/slow/" in request.path and (asked.set(), released.wait(60))

    answer, context = registry.from_folder(tmp_path / "other", stall), ca.server_context("127.0.0.1")
    with registry.serving(answer, context) as origin, ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        stack.callback(released.set)
        team = f"{origin.place}/team"
        environment = {"image": local, "allow_images": [f"{team}/*", local], "setup": ["cp /etc/mark /built"]}
        server = service("--max-sandboxes", "1", policy={"environment": environment})
        post = server.client.post
        assert server.client.get("/v1/capabilities").json()["images"] == [f"{team}/*"]
        for image, status in ((local, 403), (f"{origin.place}/other/a", 403), (f"{team}/..", 422)):
            assert post("/v1/sandboxes", json={"image": image}).status_code == status
        assert not origin.seen
        slow = thread.submit(post, "/v1/sandboxes", json={"image": f"{team}/slow"})
        assert asked.wait(60)
        assert server.run("cat /built")["stdout"] == "the server's"
        snapshot = take(server, box := server.sandbox(image=f"{team}/a")).json()["id"]
        server.client.delete(f"/v1/sandboxes/{box}")
        assert server.run("cat /built", sandbox={"snapshot": snapshot})["stdout"] == "the client's"
        server.stop()
        assert slow.result().status_code == 503


def test_an_image_whose_setup_fails_still_counts_towards_the_storage(workspace, tmp_path, monkeypatch):
    (tmp_path / "ca").mkdir()
    registry.use_home(monkeypatch, tmp_path / "home", ca := CA(tmp_path / "ca"))
    own = images.busybox(tmp_path / "image")
    answer = registry.from_folder(tmp_path / "image", lambda request: None)
    with registry.serving(answer, ca.server_context("127.0.0.1")) as origin:
        environment = {"image": own, "allow_images": [f"{origin.place}/*"], "setup": ["false"]}
        policy = fumehood.Policy.from_dict({"environment": environment})
        named = ClientImages(Ceiling(policy, str(workspace)), max_bytes=1000)

        async def begin(name):
            await named.begin(f"{origin.place}/{name}")

        with closing(named):
            with pytest.raises(fumehood.SetupError, match="exited with 1"):
                asyncio.run(begin("first"))
            with pytest.raises(Refusal, match="or more"):
                asyncio.run(begin("second"))


def test_a_server_takes_no_devcontainer_since_its_clients_can_edit_that(workspace):
    with pytest.raises(fumehood.UnsupportedError, match="without end"):
        Ceiling(fumehood.Policy.from_dict({"environment": {"devcontainer": True}}), str(workspace))


def test_a_stored_note_of_how_a_snapshot_was_narrowed_is_still_read():
    served = msgspec.json.decode((SAMPLES / "served-1.json").read_bytes(), type=Served)
    assert (served.sandbox.hide, served.sandbox.limits.timeout) == (("canary",), 30)
