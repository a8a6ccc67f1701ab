import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from fumehood.errors import SetupError
from fumehood.evidence import keys
from fumehood.evidence.audit import AuditLog
from fumehood.evidence.state import request_cancel, state_folder, take_cancellations


def test_state_folder_follows_the_environment_and_is_private(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.setenv("FUMEHOOD_HOME", f"{tmp_path}/link/own")
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}/xdg")
    monkeypatch.setenv("HOME", f"{tmp_path}/home")
    assert state_folder() == f"{tmp_path}/own"
    monkeypatch.delenv("FUMEHOOD_HOME")
    assert state_folder() == f"{tmp_path}/xdg/fumehood"
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert state_folder() == f"{tmp_path}/home/.local/state/fumehood"
    assert os.stat(state_folder()).st_mode & 0o777 == 0o700


def test_unusable_state_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    for name in ("file", "file/below", "shared"):
        with pytest.raises(SetupError) as refusal:
            state_folder(tmp_path / name)
        assert "FUMEHOOD_HOME" in refusal.value.remedy


@pytest.mark.root_only
def test_state_folder_of_another_user_is_refused(fumehood_home):
    assert state_folder()
    os.chown(fumehood_home, 12345, 12345)
    with pytest.raises(SetupError, match="another user"):
        state_folder()


def test_supervisor_takes_only_its_own_cancellations():
    state = state_folder()
    assert take_cancellations(state, {"sb_1"}) == []
    request_cancel(state, "sb_1", "ex_1")
    request_cancel(state, "sb_2", None)
    assert take_cancellations(state, {"sb_1", "ex_1"}) == ["ex_1"]
    assert take_cancellations(state, {"ex_1", "sb_2"}) == ["sb_2"]
    with pytest.raises(SetupError, match="not an ID"):
        request_cancel(state, "sb_/../x", None)


def test_racing_first_uses_agree_on_one_key(fumehood_home):
    together = threading.Barrier(8)

    def first_use(_):
        together.wait()
        return keys.public_key(str(fumehood_home))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(first_use, range(8)))) == 1
    assert sorted(os.listdir(fumehood_home)) == ["etc", "signing.key"]


@pytest.mark.parametrize("damage", [lambda key: b"", lambda key: key[:64], lambda key: b"0" * 16 + key[16:]])
def test_damaged_key_is_an_error_and_is_not_replaced(fumehood_home, damage):
    keys.preload(str(fumehood_home))
    path = fumehood_home / "signing.key"
    path.write_bytes(damaged := damage(path.read_bytes()))
    log = AuditLog(str(fumehood_home), "sb_1", keep="always")
    with pytest.raises(SetupError, match="damaged"):
        log.seal("hash", failed=False)
    assert path.read_bytes() == damaged


def test_key_that_others_can_read_is_refused(fumehood_home):
    keys.preload(str(fumehood_home))
    (fumehood_home / "signing.key").chmod(0o644)
    with pytest.raises(SetupError, match="others"):
        keys.preload(str(fumehood_home))


def test_public_key_is_standard_pem():
    public = keys.public_key(state_folder())
    assert load_pem_public_key(keys.to_pem(public).encode()).public_bytes_raw() == public
