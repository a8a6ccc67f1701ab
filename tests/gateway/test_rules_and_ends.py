"""The gateway when its rules change, and when its sandbox ends."""

import pytest

import fumehood


def test_the_last_bytes_of_a_command_reach_their_server(tcp_server, eventually):
    server = tcp_server()
    policy = fumehood.Policy.from_dict({"network": {"allow": [f"localhost:{server.port}"]}})
    assert fumehood.run(["bash", "-c", f"echo bye >/dev/tcp/127.0.0.1/{server.port}"], policy).exit_code == 0
    assert eventually(lambda: b"bye" in bytes(server.received))


def test_rules_whose_port_cannot_be_opened_leave_the_old_ones_in_force(serve, sandbox, policy_for):
    server = serve(tls=False)
    box = sandbox(allow=[server])
    listen = (
        "import socket,time; s=socket.create_server(('127.0.0.1',4567)); print(flush=True); time.sleep(60)"
    )
    next(box.start(["python3", "-c", listen]).stream())
    with pytest.raises(fumehood.SetupError, match="4567"):
        box.update_rules(fumehood.Policy.from_dict({"network": {"allow": ["localhost:4567"]}}))
    assert box.run(["curl", "-sS", server.url]).stdout == "hello\n"
    box.update_rules(fumehood.Policy())
    assert box.run(["curl", "-sS", server.url]).exit_code != 0
    assert len(server.requests) == 1


def test_new_rules_cannot_change_what_the_kernel_already_holds(serve, sandbox):
    box = sandbox(allow=[serve()])
    with pytest.raises(fumehood.PolicyError, match="cannot change filesystem"):
        box.update_rules(fumehood.Policy.from_dict({"filesystem": {"mode": "read-only"}}))
