"""The page on environments, with a small local image in place of a registry's."""

import images
import pytest

from examples import Reader

pytestmark = pytest.mark.once


def test_the_examples_run_in_an_image(workspace, tmp_path):
    replace = {"alpine:3": images.busybox(tmp_path / "image")}
    Reader(workspace, replace=replace).follow("docs/environments.md")
