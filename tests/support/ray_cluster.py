"""A two-node Ray cluster for tests/integrations/test_fleet.py, which runs this file in its own namespaces.

It goes through the scenarios and writes what it saw to `seen.json`. The test judges that.
"""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOME = Path.home()
SECRETS = {"a": "fake-secret-of-node-a", "b": "fake-secret-of-node-b"}
seen = {}


def until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def caught(call):
    try:
        return call()
    except fumehood.FumehoodError as error:
        return error


def plain(value):
    if isinstance(value, fumehood.Result):
        return value.to_dict()
    return {"error": type(value).__name__, "message": str(value), "results": getattr(value, "results", None)}


def start_nodes():
    """Each node has its own state folder and secrets, as another machine would."""
    cluster, nodes = Cluster(), {}
    for name, secret in SECRETS.items():
        own = {"FUMEHOOD_HOME": f"{HOME}/state-{name}", "NODE": name, f"ONLY_{name.upper()}": secret}
        os.environ.update(own)
        first = {"include_dashboard": False} if name == "a" else {}
        sizes = {"num_cpus": 2, "memory": 1 << 30, "object_store_memory": 80 << 20}
        nodes[name] = cluster.add_node(node_ip_address="127.0.0.1", **sizes, **first)
        for variable in own:
            del os.environ[variable]
    os.environ["FUMEHOOD_HOME"] = f"{HOME}/state"
    ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
    seen["ids"] = {name: node.node_id for name, node in nodes.items()}
    return cluster, nodes


def secrets_and_refusal():
    received, carried = [], []

    class Service(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["Authorization"])
            self.send_response(204)
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Service)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://api.test:{server.server_port}"
    service = {"url": url, "secret": {"env": "ONLY_B"}, "headers": {"Authorization": "Bearer {secret}"}}
    policy = {
        "network": {"resolve": {"api.test": "127.0.0.1"}},
        "services": {"api": service},
        "rules": [{"effect": "allow", "action": "http:GET"}],
    }
    os.environ["ONLY_B"] = "fake-secret-of-the-caller"
    send, get = Node.send, ray.get
    Node.send = lambda node, *words: (carried.append(repr(words)), send(node, *words))[1]
    ray.get = lambda *args, **options: (carried.append(repr(answer := get(*args, **options))), answer)[1]
    with Fleet(fumehood.Policy.from_dict(policy), size=0) as fleet:
        results = fleet.map([["curl", "-sS", url]] * 3)
        seen["secrets"] = {
            "nodes": fleet.nodes(),
            "results": results,
            "received": received,
            "carried": carried,
        }
    Node.send, ray.get = send, get


def breakdown(fleet):
    """Nodes that were admitted, and then cannot make a sandbox for a while."""
    seen["broken"] = []
    for broken in ("a", "b", "ab"):
        for name in broken:
            (HOME / f"state-{name}").chmod(0o770)
        seen["broken"].append(caught(lambda: fleet.run("echo $NODE")))
        for name in broken:
            (HOME / f"state-{name}").chmod(0o700)


def images_and_files(stack):
    """Gives a fleet that starts from a snapshot."""
    sys.path.insert(0, str(Path(__file__).parent))
    import images

    reference = images.busybox(HOME / "image", {"etc/old": "old", "opt/folder/old": "old"})
    step = "rm -r /etc/old /opt/folder; mkdir /opt/folder; cat /proc/sys/kernel/random/uuid >/built"
    passing = fumehood.Policy.from_dict({"env": {"pass": ["NODE"]}})
    policy = passing.merged({"environment": {"image": reference, "setup": [step]}})
    if fumehood.run("true").limits["cpus"].mechanism != "none":
        policy = policy.merged({"limits": {"cpus": 1.5}})  # Ray takes such a fraction only for some resources
    (HOME / "given").write_text("given\n")
    send, sent = Node.send, []
    Node.send = lambda node, *words: (sent.append((node.id, *words[:3])), send(node, *words))[1]

    def use(name, fleet, files):
        check = "test ! -e /etc/old -a ! -e /opt/folder/old && mkdir out && cat /in /built >out/file"
        places = [HOME / f"{name}-{n}" for n in range(2)]
        fleet.map([{"command": check, "inputs": files, "outputs": {"out": place}} for place in places])
        seen[name] = {
            "sent": [(words[0], words[3]) for words in sent if words[1] == "receive_layer"],
            "outputs": [(place / "file").read_text() for place in places],
        }
        sent.clear()

    with Fleet(policy, size=0) as fleet, fumehood.Sandbox(policy) as box:
        shutil.rmtree(HOME / "image")  # as on another machine
        use("image", fleet, {"/in": HOME / "given"})
        breakdown(fleet)  # on this fleet, as each new one starts a Python on every node
        box.run("echo later >/in")
        snapshot = box.snapshot()
    use("snapshot", lasting := stack.enter_context(Fleet(passing, size=0, snapshot=snapshot)), None)
    Node.send = send
    return lasting


def late_node(fleet, cluster):
    """It takes the place of the node that was lost."""
    os.environ.update(FUMEHOOD_HOME=f"{HOME}/state-c", NODE="c")
    sizes = {"num_cpus": 1, "memory": 1 << 30, "object_store_memory": 80 << 20}
    node = cluster.add_node(node_ip_address="127.0.0.1", wait=False, **sizes)
    os.environ["FUMEHOOD_HOME"] = f"{HOME}/state"
    del os.environ["NODE"]
    until(lambda: any(one["id"] == node.node_id and one["status"] == "ready" for one in fleet.nodes()))
    with ExitStack() as stack:
        boxes = {box.node: box for box in (stack.enter_context(fleet.sandbox()) for _ in range(3))}
        seen["joined"] = boxes[node.node_id].run("echo $NODE; cat /in")


def work_and_loss(victim):
    workspace = HOME / "work"
    workspace.mkdir()
    policy = {"env": {"pass": ["NODE"]}, "limits": {"cpus": 0.5, "memory": "256MiB"}}
    if fumehood.run("true").limits["cpus"].mechanism == "none":  # no cgroups here, so none can be stated
        del policy["limits"]
    seen["limited"], each = "limits" in policy, 4 if "limits" in policy else 2
    with Fleet(fumehood.Policy.from_dict(policy), workspace, size=1, labels={"task": "7"}) as fleet:
        seen["run"] = fleet.run("cat; echo $A >&2; exit 3", input="in", env={"A": "a"})
        runpy.run_path(sys.argv[1])["grade"](fleet)
        seen["keys"] = {node["id"]: node["key"] for node in fleet.nodes()}
        with fleet.sandbox() as box:
            box.write_file("/tmp/a", "kept")
            until(lambda: ray.available_resources().get("CPU") == 4 - 2 / each)
            seen["box"] = {
                "result": box.run("cat /tmp/a"),
                "read": box.read_file("/tmp/a").decode(),
                "missing": caught(lambda: box.read_file("/tmp/b")),
                "attested": "mounts" in box.attest(),
                "free": ray.available_resources(),
            }
        seen["box"] |= {"events": box.events(), "closed": caught(lambda: box.run("true"))}

        # Sandboxes fill both nodes, and make way for two batches so that each has half its jobs on each node.
        blocks = [fleet.sandbox() for _ in range(2 * each)]
        blocks = sorted(blocks, key={block: block.__enter__().node for block in blocks}.get)
        job = "touch began-{}-$NODE-$(cat /proc/sys/kernel/random/uuid); until [ -e go ]; do sleep 0.1; done"
        with ThreadPoolExecutor(2) as threads:
            batches = {}
            for retries in (0, 1):
                for block in blocks[retries::2]:
                    block.__exit__(None, None, None)
                jobs = [job.format(retries) + "; echo $NODE"] * each
                batches[retries] = threads.submit(caught, lambda j=jobs, r=retries: fleet.map(j, retries=r))
                until(lambda r=retries: len(list(workspace.glob(f"began-{r}-*"))) == each)
            seen["on_b"] = [len(list(workspace.glob(f"began-{retries}-b-*"))) for retries in (0, 1)]
            for processes in victim.all_processes.values():
                for started in processes:
                    os.kill(started.process.pid, signal.SIGKILL)
            until(lambda: any(node["status"] == "lost" for node in fleet.nodes()))
            (workspace / "go").touch()
            seen["batches"] = [batch.result() for batch in batches.values()]
        seen["began"] = [len(list(workspace.glob(f"began-{retries}-*"))) for retries in (0, 1)]
        seen["after"] = {"nodes": fleet.nodes(), "result": fleet.run("echo $NODE")}
    until(lambda: ray.available_resources().get("CPU") == 2)  # no reservation is left behind
    seen["closed"] = caught(lambda: fleet.run("true"))


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "Ray may run only where it can reach nothing"
    )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    import ray
    from ray.cluster_utils import Cluster

    import fumehood
    from fumehood.fleet import Fleet
    from fumehood.fleet.cluster import Node

    seen["unconnected"] = caught(Fleet)
    cluster, nodes = start_nodes()
    seen["too_big"] = caught(lambda: Fleet(fumehood.Policy.from_dict({"limits": {"cpus": 64}})))
    exec(sys.argv[2].replace('ray.init(address="auto")', ""), {})  # the manual's example; this is connected
    secrets_and_refusal()
    with ExitStack() as stack:
        lasting = images_and_files(stack)
        work_and_loss(nodes["b"])
        late_node(lasting, cluster)
    (HOME / "seen.json").write_text(json.dumps(seen, default=plain))
    sys.stdout.flush()
    os._exit(0)  # this is PID 1 of its namespace, so the kernel ends the rest of the cluster
