import pytest
from projects import shell

import fumehood

CHECKPOINT = fumehood.Policy.from_dict({"filesystem": {"checkpoint": True}})


@pytest.fixture
def store():
    return fumehood.Store()


@pytest.fixture
def project(repo):
    """Tracked, staged, untracked and ignored files, an ignored folder, branches, a tag and a stash."""
    shell(
        repo,
        """
        mkdir -p pkg/a pkg/b node_modules/left logs empty
        printf 'node_modules/\\n*.log\\n*.bin\\n' > .gitignore
        echo a > pkg/a/a.txt; echo b > pkg/b/b.txt; echo 'echo hi' > run.sh; chmod 755 run.sh
        ln -s pkg/a/a.txt link
        git add -A; git commit -qm More; git tag -a v1 -m One; git branch packed; git gc -q
        git switch -qc feature; echo f > f.txt; git add f.txt; git commit -qm Feature; git switch -q main
        echo stashed >> README.md; git stash -q
        echo staged >> pkg/b/b.txt; git add pkg/b
        echo notes > notes.txt; chmod 600 notes.txt
        echo log > logs/today.log; echo pad > node_modules/left/pad.js
        """,
    )
    return repo


@pytest.fixture
def run():
    """Runs a script in a sandbox with a checkpoint, and returns the sandbox's ID."""

    def run_script(folder, script, **filesystem):
        result = fumehood.run(["sh", "-ec", script], CHECKPOINT.merged({"filesystem": filesystem}), folder)
        assert result.exit_code == 0, result.stderr
        return result.sandbox_id

    return run_script


@pytest.fixture
def meanwhile():
    """Like `run`, but the host runs a script of its own while the sandbox is open."""

    def run_both(folder, script, host_folder, host_script):
        with fumehood.Sandbox(CHECKPOINT, folder) as box:
            result = box.run(["sh", "-ec", script])
            assert result.exit_code == 0, result.stderr
            shell(host_folder, host_script)
        return box.id

    return run_both
