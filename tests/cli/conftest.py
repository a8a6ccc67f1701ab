import pytest
from terminal import interactive_shell


@pytest.fixture
def terminal(workspace):
    """An interactive shell in `workspace`, on a real terminal."""
    with interactive_shell(workspace) as shell:
        yield shell
