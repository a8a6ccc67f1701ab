import pytest

CALLS = {"name": "calls", "action": "http:*", "max": 100}


@pytest.mark.parametrize("scope", ["sandbox", "shared"])
def test_twenty_parallel_clients_get_exactly_a_hundred_calls(serve, sandbox, scope):
    server = serve(tls=False)
    box = sandbox(server, budgets=[{**CALLS, "scope": scope}])
    client = f"curl -s -o /dev/null -w '%{{http_code}}\\n' '{server.url}/[1-8]'"
    codes = box.run(f"for n in $(seq 20); do {client} & done; wait").stdout.split()
    assert (len(server.requests), codes.count("200"), len(codes)) == (100, 100, 160)
    totals = [event["budgets"][0]["spent"] for event in box.events() if event.get("effect") == "allow"]
    assert sorted(totals) == list(range(1, 101))


def test_a_path_with_several_readings_is_one_call(serve, sandbox):
    server = serve()
    box = sandbox(server, budgets=[{**CALLS, "max": 2}])
    result = box.run(["curl", "-s", f"{server.url}/a%2Fb;c/[1-3]"])
    assert len(server.requests) == 2
    assert [(denial.code, denial.rule) for denial in result.denials] == [("over_budget", "calls")]


def test_a_sum_is_read_from_the_body(serve, sandbox):
    server = serve()
    box = sandbox(server, budgets=[{**CALLS, "sum": "json.to", "max": 3}])
    for body in ('{"to": ["a", "b"]}', '{"to": ["c", "d"]}', "{}", '{"to": ["e"]}'):
        box.run(["curl", "-s", "-H", "content-type: application/json", "-d", body, server.url])
    assert [request.body for request in server.requests] == [b'{"to": ["a", "b"]}', b'{"to": ["e"]}']
