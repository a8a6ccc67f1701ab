from fumehood.policy.outside import Outside


def test_an_outside_command_is_led_to_no_writable_place(tmp_path):
    (tmp_path / "alias").symlink_to(work := tmp_path / "work")
    environ = {
        "PATH": f"{work}/.venv/bin:/usr/bin::bin:{tmp_path}/alias/bin:{work}-other",
        "VIRTUAL_ENV": f"{work}/.venv",
        "URL": "https://example.test:1",
    }
    assert Outside(Outside(environ, (str(work),))).variables() == {
        "PATH": f"/usr/bin:{work}-other",
        "URL": "https://example.test:1",
    }


def test_an_outside_command_leaves_a_writable_folder_but_keeps_its_files(tmp_path):
    (tmp_path / "token").touch()
    assert Outside({}).place(("-n", "token"), str(tmp_path)) == (["-n", "token"], str(tmp_path))
    moved = Outside({}, (str(tmp_path),)).place(("-n", "token"), str(tmp_path))
    assert moved == (["-n", f"{tmp_path}/token"], "/")
