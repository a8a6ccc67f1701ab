"""Drives `fumehood serve` over its Unix socket, with the standard library alone.

fumehood serve --socket /tmp/fumehood.sock --mode ephemeral &
python3 examples/serve/client.py /tmp/fumehood.sock
"""

import http.client
import json
import socket
import sys

JOB = b"""
squares = [n * n for n in (1, 2, 3)]
print(*squares, sep="\\n")
open("total", "w").write(str(sum(squares)))
"""


def call(method, path, body=None):
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(sys.argv[1])
    if isinstance(body, dict):
        connection.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
    else:
        connection.request(method, path, body)
    response = connection.getresponse()
    if response.status >= 400:
        sys.exit("{error}; {remedy}".format(**json.load(response)))
    return response


def main():
    narrowing = {"network": "disabled", "labels": {"example": "squares"}}
    box = "/v1/sandboxes/" + json.load(call("POST", "/v1/sandboxes", narrowing))["id"]
    try:
        call("PUT", f"{box}/file?path=job.py", JOB)
        command = json.load(call("POST", f"{box}/commands", {"command": "python3 job.py", "wait": False}))
        for line in call("GET", f"/v1/commands/{command['id']}/events"):
            if line.startswith(b"data: "):
                data = json.loads(line.removeprefix(b"data: "))
                print(data["text"] if "text" in data else f"{data['status']} {data['exit_code']}\n", end="")
        print("total:", call("GET", f"{box}/file?path=total").read().decode())
    finally:
        call("DELETE", box)


if __name__ == "__main__":
    sys.exit(main() if len(sys.argv) == 2 else __doc__)
