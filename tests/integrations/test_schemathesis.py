"""The service against its own OpenAPI document. Generated commands run in empty sandboxes with no network."""

import subprocess
import sys

from serving import Service

# A request can fit the schema and still be refused: a duration that is none, or a limit above the ceiling.
CONFIG = """
seed = 7
suppress-health-check = ["too_slow"]
request-timeout = 60
headers = {{ Authorization = "Bearer {server.token}" }}
generation = {{ max-examples = 10, database = "none" }}
checks.positive_data_acceptance.expected-statuses = ["2xx", 403, 404, 409, 422, 429]

[[operations]]
include-path-regex = "^/v1/approvals"
headers = {{ Authorization = "Bearer {server.approver_token}" }}

[[operations]]
include-path-regex = "^/v1/sandboxes/.*/(file|files|stat|exists|folder|rename|chmod|archive|commands)$"
parameters = {{ id = "{box}" }}

# A live sandbox's stream has no end, and would be read until a timeout.
[[operations]]
include-path = "/v1/sandboxes/{{id}}/events"
parameters = {{ id = "sb_none" }}

[[operations]]
include-path-regex = "^/v1/commands/"
parameters = {{ id = "{command}" }}
"""


def test_the_service_does_what_its_document_says(workspace, tmp_path):
    from openapi_spec_validator import validate

    options = ("--mode", "ephemeral", "--network", "disabled", "--timeout", "2s", "--max-sandboxes", "200")
    with Service(workspace, *options, tcp=True) as server:
        validate(server.anonymous.get("/openapi.json").json())
        config = CONFIG.format(server=server, box=server.sandbox(), command=server.run("echo hi")["id"])
        (tmp_path / "schemathesis.toml").write_text(config)
        argv = ["run", f"{server.url}/openapi.json", "--checks", "all", "--phases", "coverage,fuzzing"]
        done = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", *argv], cwd=tmp_path, capture_output=True, text=True
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        counts = server.client.get("/metrics").text
    for operation in ("run", "start_command", "stream_command", "cancel_command", "list_approvals"):
        assert f'operation="{operation}",code="200"' in counts
