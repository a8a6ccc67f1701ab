"""`fumehood agent --continue`."""


def test_an_agent_continues_a_staged_run_with_its_workspace_and_home(machine, repo):
    first = machine.run("echo one > steps; echo kept > ~/note", "--mode", "staged", cwd=repo)
    id = first.stderr.partition("fumehood apply ")[2].split()[0]
    done = machine.run("cat ~/note >> steps", "--continue", id)  # from another folder
    assert done.returncode == 0 and f"Continuing {id}" in done.stderr and not (repo / "steps").exists()
    assert machine.fumehood("apply", "last", cwd=repo).returncode == 0
    assert (repo / "steps").read_text() == "one\nkept\n"
