"""A gateway follows its key file, also through a moment when it cannot read it."""

import os
from unittest.mock import Mock

import pytest

from fleethealth.infra.http import tokens
from fleethealth.infra.http.tokens import Forged, Holder, Verifier, changing_keys
from fleethealth.schemas.errors import BadInput


def test_a_revocation_while_no_file_can_be_opened_is_not_lost(tmp_path, caplog, monkeypatch):
    with changing_keys(tmp_path / "keys", create=True) as keys:
        header = f"Bearer {keys.issue(Holder('agent', 'h0'))}".encode()
    verifier = Verifier(tmp_path / "keys")
    with changing_keys(tmp_path / "keys") as keys:
        keys.revoke("h0")
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "read_secret", Mock(side_effect=BadInput("cannot read keys: Too many open files")))
        changes = [verifier.refresh(), verifier.refresh()]
    assert (verifier.verify_header(header).name, caplog.text.count("Too many open files")) == ("h0", 1)
    assert [*changes, verifier.refresh(), verifier.refresh()] == [False, False, True, False]
    with pytest.raises(Forged, match="revoked"):
        verifier.verify_header(header)


@pytest.mark.parametrize(("before", "after"), [(0o600, 0o600), (0o640, 0o640), (0o666, 0o640)])
def test_a_server_that_reads_the_key_file_through_its_group_can_still_read_it_after_a_change(tmp_path, before, after):
    with changing_keys(path := tmp_path / "keys", create=True) as keys:
        keys.rotate()
    group = 12345 if os.geteuid() == 0 else os.getegid()
    os.chown(path, -1, group)
    path.chmod(before)
    with changing_keys(path) as keys:
        keys.revoke("h0")
    assert (path.stat().st_mode & 0o777, path.stat().st_gid) == (after, group)


def test_a_group_that_cannot_be_kept_does_not_pass_its_right_to_another(tmp_path, monkeypatch):
    with changing_keys(path := tmp_path / "keys", create=True) as keys:
        keys.rotate()
    path.chmod(0o640)
    monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    with changing_keys(path) as keys:
        keys.revoke("h0")
    assert path.stat().st_mode & 0o777 == 0o600
