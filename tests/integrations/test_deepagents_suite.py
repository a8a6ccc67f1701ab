"""LangChain's own conformance suite for sandbox backends."""

import inspect
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from deepagents.backends.protocol import ExecuteResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from langchain_tests.integration_tests.sandboxes import SandboxIntegrationTests
from offline import stay_offline

from fumehood.integrations.deepagents import FumehoodBackend

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:Class-scoped fixture")]

ABSOLUTE = "the suite expects relative paths from glob, and BaseSandbox gives absolute ones"
FAIL_FOR_ANY_BACKEND = {
    "test_write_existing_file_fails": "the suite expects an error, and BaseSandbox overwrites",
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_directories": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
}


@pytest.fixture(autouse=True, scope="module")
def _offline(tmp_path_factory):
    yield from stay_offline(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def backend():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.path.dirname(sys.executable)}:/usr/bin:/bin")  # the suite runs `python`
        with FumehoodBackend() as backend:
            yield backend


class TestSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, backend):
        return backend

    @pytest.fixture(autouse=True)
    def _expect_known_failures(self, request):
        if reason := FAIL_FOR_ANY_BACKEND.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


# The suite counts on pytest-asyncio's auto mode, which is off here.
for _, method in inspect.getmembers(TestSuite, inspect.iscoroutinefunction):
    pytest.mark.asyncio(method)


class Unconfined(BaseSandbox):
    """The plainest backend there can be, with nothing of Fumehood in it."""

    id = "unconfined"

    def execute(self, command, *, timeout=None):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        return ExecuteResponse(done.stdout + done.stderr, done.returncode)

    def upload_files(self, files):
        for path, content in files:
            Path(path).write_bytes(content)
        return [FileUploadResponse(path) for path, _ in files]

    def download_files(self, paths):
        raise NotImplementedError


@pytest.mark.parametrize("name", FAIL_FOR_ANY_BACKEND)
def test_each_expected_failure_fails_at_the_same_line_with_no_sandbox(name, backend, tmp_path):
    def failing_line(backend, root):
        with pytest.raises(AssertionError) as failure:
            getattr(TestSuite(), name)(backend, root)
        return traceback.extract_tb(failure.tb)[-1].lineno

    assert failing_line(backend, f"/tmp/{name}") == failing_line(Unconfined(), str(tmp_path))


def test_the_reasons_given_for_them_are_true(backend):
    backend.write("/tmp/reasons/a.txt", "old")
    assert backend.write("/tmp/reasons/a.txt", "new").error is None
    assert backend.sandbox.read_file("/tmp/reasons/a.txt") == b"new"
    assert [match["path"] for match in backend.glob("?.txt", "/tmp/reasons").matches] == [
        "/tmp/reasons/a.txt"
    ]
