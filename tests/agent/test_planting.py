"""No run can add a profile, or change where one leads."""

import shutil


def test_a_missing_folder_of_profiles_cannot_be_made(machine):
    config = machine.home / ".config"
    shutil.rmtree(config / "fumehood")
    script = (
        f"cd {config}; touch other; mv fumehood old; mkdir -p fumehood/agents; touch fumehood/agents/a.toml"
    )
    machine.fumehood("run", "--write", config, "--", "sh", "-c", script)
    assert (config / "other").exists() and not list(config.rglob("*.toml"))


def test_links_on_the_way_to_a_profile_are_held(machine):
    config, kept = machine.home / ".config", machine.workspace / "kept.toml"
    kept.write_text("mine")
    machine.profile.with_name("linked.toml").symlink_to(kept)
    (config / "fumehood").symlink_to((config / "fumehood").rename(machine.home / "dotfiles"))
    script = f"echo > kept.toml; cd {config}; touch other; rm fumehood"
    machine.fumehood("run", "--write", config, "--", "sh", "-c", script)
    assert (config / "other").exists() and (config / "fumehood").is_symlink() and kept.read_text() == "mine"
    kept.unlink()
    assert "could create" in machine.fumehood("run", "--", "true").stderr
