"""Times, ACLs and extended attributes, from a real sandbox to the host."""

import os
import struct
import subprocess

import pytest
from stages import rule, sh

from fumehood import ConflictError, Policy
from fumehood.api import staged
from fumehood.workspace.files.nofollow import entry
from fumehood.workspace.staging import stage as stages
from fumehood.workspace.staging.changes import Change

BOTH = pytest.mark.parametrize("staging", ["overlay", "copy"])
MAKE = "printf 'out: src other\\n\\tcat src other | tr -d 0-9 >out\\n' >Makefile; echo a | tee src other"
BUILT = f"{MAKE}; echo out >.gitignore; touch -d '1 hour ago' src other; make"
TICK = "sleep 0.02"
SHARED = "mkdir d; echo old >d/f; chmod 600 d/f; setfacl -m u:4242:rw d/f"


@pytest.fixture(autouse=True)
def programs(need):
    need("make")
    need("setfacl")


def is_fresh(top):
    return subprocess.run(["make", "-q"], cwd=top).returncode == 0


def acl(top, path):
    return sh(f"getfacl -nc {path}", top).split()


def xattr(verb, *arguments):
    return f'python3 -c "import os; os.{verb}xattr{arguments!r}"'


@pytest.mark.parametrize(
    ("script", "fresh"),
    [
        (f"echo b >src; make; {TICK}; echo c >src", False),
        (f"echo b >src; {TICK}; make", True),
        (f"echo a1 >src; {TICK}; make", True),  # the same bytes are built again
        (f"echo b >src; make; {TICK}; touch other", False),
    ],
)
def test_make_says_on_the_host_what_it_said_inside(script, fresh, run, state, repo):
    sh(BUILT, repo)
    staged.apply(state, run(f"{TICK}; {script}", repo))
    assert is_fresh(repo) == fresh


def test_what_the_host_built_meanwhile_is_stale_after_the_runs_edit(run, state, repo):
    sh(BUILT, repo)
    id = run("echo b >src", repo)
    sh(f"{TICK}; make -B", repo)
    staged.apply(state, id)
    assert not is_fresh(repo)


def test_what_the_run_built_is_stale_after_the_hosts_edit_meanwhile(stage, state, repo):
    id = stage(BUILT, "", top=repo)
    sh(f"{TICK}; echo host >other; {TICK}", repo)
    sh("echo b >src; make", stage.files)
    staged.apply(state, id)
    assert not is_fresh(repo)


@BOTH
def test_files_new_folders_and_symlinks_keep_their_times(staging, run, state, workspace):
    sh("mkdir a; echo >a/f; touch -d @1000.5 a/f a", workspace)
    id = run("mv a b; echo >new; ln -s new link; touch -hd @2000.25 link; touch -d @-5 new", staging=staging)
    staged.apply(state, id)
    times = [(workspace / name).lstat().st_mtime for name in ("b", "b/f", "link", "new")]
    assert times == [1000.5, 1000.5, 2000.25, -5]


def test_a_new_time_alone_does_not_pass_a_rule(stage, state, workspace):
    id = stage("touch -d @5 a.tf b", "touch -d @9 a.tf b new", rules=rule("deny", "*.tf"))
    staged.apply(state, id)
    assert [(workspace / name).stat().st_mtime for name in ("a.tf", "b")] == [5, 9]


@BOTH
@pytest.mark.parametrize(
    ("edit", "path"),
    [
        ("echo new >>d/f", "d/f"),
        ("sed -i s/old/new/ d/f", "d/f"),
        ("echo new >t; chmod --reference d/f t; mv t d/f", "d/f"),
        ("mv d e", "e/f"),
        ("mv d e; sed -i s/old/new/ e/f", "e/f"),
    ],
)
def test_a_file_keeps_its_acl_and_attributes(staging, edit, path, run, state, workspace):
    sh(f"{SHARED}; {xattr('set', 'd/f', 'user.kept', b'1')}", workspace)
    before = acl(workspace, "d/f")
    staged.apply(state, run(edit, staging=staging))
    assert acl(workspace, path) == before
    assert "group::---" in before
    assert os.getxattr(workspace / path, "user.kept") == b"1"


@pytest.mark.parametrize("edit", ["mv d/f g; sed -i s/old/new/ g", "cp d/f g; chmod --reference d/f g"])
def test_a_file_that_cannot_be_traced_is_not_opened_to_its_group(edit, run, state, workspace):
    sh(SHARED, workspace)
    staged.apply(state, run(edit))
    assert "group::---" in acl(workspace, "g")


def test_moved_and_rewritten_namesakes_each_keep_their_own_acl(run, state, workspace):
    sh("mkdir -p p/a p/b p/c; echo old | tee p/a/f p/b/f p/c/f; chmod 660 p/*/f", workspace)
    sh("setfacl -m u:1:r p/a/f; setfacl -m u:2:r p/b/f", workspace)
    before = acl(workspace, "p/*/f")
    staged.apply(state, run("mv p q; sed -i s/old/new/ q/*/f"))
    assert acl(workspace, "q/*/f") == before


def test_a_file_in_the_lower_layer_keeps_its_acl(run, state, workspace, all_is_large):
    sh(f"{SHARED}; mv d node_modules", workspace)
    before = acl(workspace, "node_modules/f")
    staged.apply(state, run("sed -i s/old/new/ node_modules/f"))
    assert acl(workspace, "node_modules/f") == before


@BOTH
def test_default_acls_and_changes_to_acls_are_as_outside(staging, run, state, workspace, tmp_path):
    before = (
        f"setfacl -dm g:4242:rx,o::- .; {SHARED}; mkdir plain k; setfacl -bk plain; echo >plain/p; echo >b"
    )
    script = """mkdir -p n/m; echo >n/m/f; echo >top; mv plain/p d/p; mv d e; setfacl -b b; setfacl -k k
    setfacl -dm u:$(id -u):r plain; echo >plain/q"""
    (outside := tmp_path / "plain").mkdir()
    sh(f"{before}; {script}", outside)
    sh(before, workspace)
    id = run(script, staging=staging)
    assert "(default ACL removed)" in staged.diff(state, id)["summary"]
    staged.apply(state, id)
    listing = "find . -mindepth 1 | sort | xargs getfacl -n"
    assert sh(listing, workspace) == sh(listing, outside)


@BOTH
def test_a_change_to_attributes_alone_is_shown_and_applied(staging, run, state, workspace):
    sh(f"mkdir d; echo >f; {xattr('set', 'f', 'user.gone', b'1')}", workspace)
    edits = [xattr("remove", "f", "user.gone"), xattr("set", "d", "user.\x1b[2J", b"2")]
    id = run("; ".join(edits), staging=staging)
    summary = staged.diff(state, id)["summary"]
    assert "f  (attribute user.gone removed)" in summary and "\x1b" not in summary
    staged.apply(state, id)
    assert (os.listxattr(workspace / "f"), os.getxattr(workspace / "d", "user.\x1b[2J")) == ([], b"2")


def test_the_hash_covers_attributes(stage, state):
    id = stage("", "echo >f")
    before = staged.diff(state, id)["hash"]
    os.setxattr(stage.files / "f", "user.a", b"1")
    assert staged.diff(state, id)["hash"] != before


def test_no_attribute_that_gives_privilege_reaches_the_host(stage, state, workspace):
    id = stage("echo >old", "echo x | tee old new; mkdir d")
    names = ["user.overlay.opaque", "user.overlay.redirect", "user.fuseoverlayfs.override_stat", "user.fine"]
    values = dict.fromkeys(names, b"y")
    if not os.geteuid():
        values |= {
            "trusted.overlay.opaque": b"y",
            "security.capability": struct.pack("5I", 2 << 24, 1, 0, 0, 0),
        }
        os.setxattr(workspace / "old", "security.capability", values["security.capability"])
    for path in ("old", "new", "d"):
        for name, value in values.items():
            os.setxattr(stage.files / path, name, value)
    staged.apply(state, id)
    assert [os.listxattr(workspace / path) for path in ("old", "new", "d")] == [["user.fine"]] * 3


def test_the_hosts_new_acl_and_the_runs_new_content_are_both_kept(stage, state, workspace):
    id, clash = stage("echo old >f", "echo new >f"), stage("", "chmod 666 f")
    sh("chmod 600 f; setfacl -m u:4242:r f", workspace)
    before = acl(workspace, "f")
    with pytest.raises(ConflictError):
        staged.apply(state, clash)
    staged.apply(state, id)
    assert (acl(workspace, "f"), (workspace / "f").read_text()) == (before, "new\n")


@pytest.mark.root_only
def test_a_moved_file_keeps_its_owner_and_group(run, state, workspace):
    sh("mkdir d; echo >d/f; chmod 640 d/f; chown 0:4242 d/f; chown 4243 d", workspace)
    staged.apply(state, run("mv d e"))
    assert sh("stat -c %u:%g e e/f", workspace) == "4243:0\n0:4242\n"


@pytest.mark.parametrize("purpose", ["held", "undo"])
def test_an_assembled_stage_takes_all_this_from_its_files(purpose, state, workspace):
    sh("echo old | tee f g", workspace)
    files = stages.files_folder(state, "sb_made")
    sh(
        f"echo new | tee f g; setfacl -m u:4242:r f; {xattr('set', 'f', 'user.a', b'1')}; touch -d @7 f",
        files,
    )
    wanted, top = acl(files, "f"), str(workspace)
    changes = [Change(name, entry(top, name), entry(files, name)._replace(identity=())) for name in "fg"]
    stages.assemble(state, "sb_made", top, Policy(), changes, purpose)
    assert b"+new" in staged.diff(state, "sb_made")["patch"]
    assert staged.apply(state, "sb_made", lambda request: True, paths=[workspace / "f"])["remaining"] == ["g"]
    assert (acl(top, "f"), os.getxattr(f"{top}/f", "user.a"), os.stat(f"{top}/f").st_mtime) == (
        wanted,
        b"1",
        7,
    )
    staged.apply(state, "sb_made", lambda request: True)
    assert sh("cat f g", top) == "new\nnew\n"
