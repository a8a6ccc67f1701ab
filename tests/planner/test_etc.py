"""What packages put in /etc is inside, and what administrators wrote there is not."""

import base64
import gzip
import hashlib
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import fumehood
from fumehood.ipc.plan import Mount
from fumehood.planner import etc, etc_copy, etc_store, packages, runtime, search_path
from fumehood.planner.etc import EtcSelection
from fumehood.planner.layout import Layout
from fumehood.workspace.files.host import Host

CANARY = "canary-4f1d"
STOCK = "colour = blue\n"
LIST = "cd /etc; find . -path ./fumehood -prune -o -printf '%p %y %m %l\\n' | sort; cat tool/*.conf passwd"


def md5(text):
    return hashlib.md5(text.encode()).hexdigest()


class System:
    """A host's /etc and package databases, in a folder."""

    def __init__(self, root):
        self.root = root

    def write(self, path, content, mode=0o644):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        for folder in file.relative_to(self.root).parents:
            (self.root / folder).chmod(0o755)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        file.chmod(mode)
        return file

    def install(self, files, folders=()):
        lines = "".join(f" {path} {md5(text)}\n" for path, text in files.items())
        self.write("/var/lib/dpkg/status", f"Package: tool\nConffiles:\n{lines}")
        self.write("/var/lib/dpkg/info/tool.list", "\n".join(["/.", *files, *folders, ""]))
        for path, text in files.items():
            self.write(path, text)
        for path in folders:
            self.write(f"{path}/x", "").unlink()

    def chosen(self):
        return EtcSelection(str(self.root), ())


@pytest.fixture
def system(tmp_path, monkeypatch, fumehood_home):
    (fumehood_home / "etc").unlink(missing_ok=True)
    made = System(tmp_path / "system")
    made.install({"/etc/tool/main.conf": STOCK, "/etc/tool/other.conf": STOCK}, ["/etc/tool/conf.d"])
    monkeypatch.setattr(etc_copy, "ROOT", str(made.root))
    monkeypatch.setattr(etc_copy, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(etc_copy, "TICK_NS", 0)
    return made


def shown(command, policy=None):
    return fumehood.run(command, policy and fumehood.Policy.from_dict(policy)).stdout


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_chromium_tells_its_version(need, isolation):
    outside = subprocess.run([need("chromium"), "--version"], capture_output=True, text=True, check=True)
    assert shown(["chromium", "--version"], {"isolation": isolation}) == outside.stdout


def test_postgres_starts_with_its_socket_in_the_usual_place(need):
    import postgres

    need(postgres.BIN, "PostgreSQL")
    command = f"""PATH={postgres.BIN}:$PATH
        initdb -N -A trust db >log && pg_ctl -w -D db -l log start >log &&
        psql -Atc 'select 6 * 7' postgres; pg_ctl -D db -m immediate stop >log"""
    assert shown(command) == "42\n"


def test_run_is_private_writable_and_holds_only_folders():
    command = "find /run -type f -o -type s; touch /var/run/a /var/lock/b; ls /run/a /run/lock/b /run/systemd"
    assert shown(command) == shown(command) == "/run/a\n/run/lock/b\n"
    assert not os.path.exists("/run/lock/b")


def test_a_login_shell_keeps_the_path():
    assert shown("bash -lc 'echo $PATH'") == shown("echo $PATH")


def test_nothing_that_an_administrator_wrote_shows(system):
    system.write("/etc/tool/other.conf", CANARY)
    system.write("/etc/tool/conf.d/local.conf", CANARY)
    system.write(f"/etc/{CANARY}/empty", "")
    system.write("/etc/fonts/local.conf", CANARY)
    system.write("/etc/ssl/certs/server.pem", f"-----BEGIN CERTIFICATE-----\nPRIVATE KEY {CANARY}")
    system.write("/etc/ssl/certs/server.p12", CANARY)
    system.write("/etc/alternatives/closed", CANARY, 0o600)
    system.write(
        "/etc/ssl/openssl.cnf", f"# {CANARY}\nMinProtocol = TLSv1.3\ninput_password = \\\n {CANARY}\n"
    )
    (system.root / "etc/tool/conf.d/enabled").symlink_to("../main.conf")
    (system.root / "etc/tool/conf.d/site").symlink_to(f"/srv/{CANARY}")
    assert shown(f"grep -rs {CANARY} /etc; ls -lR /etc | grep {CANARY}") == ""
    assert shown("cd /etc/tool; ls . conf.d").split() == [".:", "conf.d", "main.conf", "conf.d:", "enabled"]
    assert shown("cat /etc/tool/conf.d/enabled /etc/ssl/openssl.cnf") == STOCK + "MinProtocol = TLSv1.3\n"


def test_an_edit_shows_neither_during_a_run_nor_after_it(system, eventually):
    with fumehood.Sandbox() as box:
        system.write("/etc/tool/main.conf", CANARY)
        system.write("/etc/tool/new.conf", CANARY)
        assert box.run("cat /etc/tool/*.conf").stdout == STOCK * 2
        assert shown("ls /etc/tool").split() == ["conf.d", "other.conf"]
    system.install({"/etc/tool/new.conf": "upgraded\n"})
    assert shown("cat /etc/tool/*.conf") == "upgraded\n"


def test_the_landlock_level_grants_only_the_packages_files(system):
    system.write("/etc/tool/other.conf", CANARY)
    command, policy = f"cat {system.root}/etc/tool/*.conf", {"isolation": "landlock"}
    assert shown(command, policy) == STOCK
    system.write("/etc/tool/main.conf", CANARY)
    assert shown(command, policy) == ""


def test_hide_covers_a_packages_file(system):
    system.write("/etc/ld.so.cache", CANARY)
    assert shown("cat /etc/ld.so.cache") == CANARY
    assert shown("cat /etc/ld.so.cache", {"filesystem": {"hide": ["/etc/ld.so.cache"]}}) == ""


def test_a_grant_in_etc_lies_on_the_copy(system):
    policy = {"filesystem": {"read": ["/etc/ld.so.cache", "/etc/ssl/certs"]}}
    command = "wc -c </etc/ld.so.cache; ls /etc/ssl/certs | wc -l"
    outside = subprocess.check_output(command, shell=True, text=True)
    assert shown(f"{command}; cat /etc/tool/main.conf", policy) == outside + STOCK


def test_later_launches_read_no_package_database(system, monkeypatch, plan):
    plan()
    monkeypatch.setattr(etc, "Packages", None)
    etc_copy._known.clear()  # as in another process
    assert os.path.exists(plan().plan.etc + "/tool/main.conf")


@pytest.mark.parametrize("damage", ["rm -r *", "for i in *.index; do echo junk >$i; done", "rm *.lock"])
def test_a_damaged_cache_is_made_again(system, fumehood_home, plan, damage):
    plan()
    subprocess.run(damage, shell=True, cwd=fumehood_home / "etc", check=True)
    etc_copy._known.clear()
    assert shown("cat /etc/tool/main.conf") == STOCK


def test_a_copy_is_pruned_only_once_no_sandbox_uses_it(system, fumehood_home, monkeypatch, plan, eventually):
    monkeypatch.setattr(etc_store, "UNUSED_SECONDS", -1)
    first = plan().plan.etc
    with fumehood.Sandbox() as box:
        system.install({"/etc/tool/main.conf": "second\n"})
        assert plan().plan.etc != first
        assert box.run("cat /etc/tool/main.conf").stdout == STOCK

    def is_pruned():
        etc_store.prepare(str(fumehood_home / "etc"))
        return not os.path.exists(first)

    eventually(is_pruned)


def test_etc_is_the_same_when_the_state_disk_has_no_room(system, monkeypatch, fumehood_home):
    (system.root / "etc/tool/link.conf").symlink_to("main.conf")
    with monkeypatch.context() as patch:
        patch.setattr(etc_store, "MIN_FREE", 1 << 62)
        without = shown(LIST)
        assert os.listdir(fumehood_home / "etc") == []
    etc_copy._known.clear()
    assert without == shown(LIST)
    assert STOCK * 3 in without


def test_a_host_without_overlays_gets_the_same_etc(tmp_path, cli):
    # A copy of the package whose overlays fail as on such a host, since the launcher loads its own modules.
    shutil.copytree(fumehood.__path__[0], tmp_path / "lib/fumehood")
    rootfs = tmp_path / "lib/fumehood/launch/rootfs.py"
    rootfs.write_text(rootfs.read_text().replace('b"overlay"', 'b"no-such-fs"'))
    command = "run", "--", "sh", "-c", f"grep -c ' /etc .* overlay ' /proc/self/mountinfo; {LIST}"
    without, usual = cli(*command, env={"PYTHONPATH": str(tmp_path / "lib")}).stdout, cli(*command).stdout
    assert (without[:2], usual[:2]) == ("0\n", "1\n")
    assert without[2:] == usual[2:]


def test_templates_and_ucf_vouch_for_files_but_not_for_passwords(system):
    generated = {
        "/etc/app.ini": "; password = example\ndefault_pw =\n",
        "/etc/db.ini": f"dbpassword='{CANARY}'\n",
    }
    system.write(
        "/var/lib/ucf/hashfile", "".join(f"{md5(text)}  {path}\n" for path, text in generated.items())
    )
    system.write("/var/lib/dpkg/info/base.md5sums", f"{md5('bell')}  usr/share/base/inputrc\n")
    for path, text in (generated | {"/etc/inputrc": "bell"}).items():
        system.write(path, text)
    assert {path for path in system.chosen().files if "tool" not in path} == {"/etc/app.ini", "/etc/inputrc"}


def pacman(system, need):
    digest = hashlib.sha256(STOCK.encode()).hexdigest()
    tree = "".join(
        f"./etc/tool/{name} time=1 sha256digest={digest}\n" for name in (r"main\056conf", "other.conf")
    )
    system.write("/var/lib/pacman/local/tool-1-1/files", "%FILES%\netc/\netc/tool/\n")
    system.write("/var/lib/pacman/local/tool-1-1/mtree", gzip.compress(f"#mtree\n{tree}".encode()))


def apk(system, need):
    digest = base64.b64encode(hashlib.sha1(STOCK.encode()).digest()).decode()
    system.write(
        "/lib/apk/db/installed",
        f"P:tool\nF:etc/tool\nR:main.conf\nZ:Q1{digest}\nR:other.conf\nZ:Q1{digest}\n",
    )


def rpm(system, need):
    build = system.root.parent / "build"
    spec = "Name: tool\nVersion: 1\nRelease: 1\nSummary: x\nLicense: MIT\nBuildArch: noarch\n%description\n"
    spec += f"%install\nmkdir %{{buildroot}}/etc; cp -r {system.root}/etc/tool %{{buildroot}}/etc\n"
    spec += "%files\n%config /etc/tool\n"
    spec = system.write("/tool.spec", spec)
    subprocess.run([need("rpmbuild"), "--quiet", "-D", f"_topdir {build}", "-bb", spec], check=True)
    database = system.root / "var/lib/rpm"
    subprocess.run(
        ["rpm", "--dbpath", database, "--justdb", "--nodeps", "-i", *build.rglob("*.rpm")], check=True
    )


@pytest.mark.parametrize("manager", [pacman, apk, rpm])
def test_other_package_managers_vouch_for_their_files(system, manager, need):
    (system.root / "var/lib/dpkg/status").unlink()
    assert not system.chosen().files
    manager(system, need)
    system.write("/etc/tool/other.conf", CANARY)
    assert list(system.chosen().files) == ["/etc/tool/main.conf"]


def test_a_host_with_no_known_packages_keeps_its_fonts_java_and_certificates(tmp_path):
    system = System(tmp_path)
    kept = ["/etc/fonts/conf.d/10.conf", "/etc/java/java-21/conf/net.properties", "/etc/ld.so.cache"]
    for path in (*kept, "/etc/other.conf"):
        system.write(path, STOCK)
    system.write("/var/lib/ca-certificates/pem/root.pem", "-----BEGIN CERTIFICATE-----")
    system.write("/etc/ssl/openssl.cnf", "")
    (tmp_path / "etc/ssl/certs").symlink_to("../../var/lib/ca-certificates/pem")
    assert set(system.chosen().files) == {*kept, "/etc/ssl/openssl.cnf", "/etc/ssl/certs/root.pem"}


def test_a_damaged_database_vouches_for_no_other_content(system):
    pacman(system, None)
    apk(system, None)
    files = [path for top in ("var", "lib") for path in (system.root / top).rglob("*") if path.is_file()]
    intact, dice = {path: path.read_bytes() for path in files}, random.Random(12)
    for _ in range(200):
        for path, content in intact.items():
            at = dice.randrange(len(content))
            path.write_bytes(
                content[:at] + dice.randbytes(dice.randrange(4)) + content[at + dice.randrange(9) :]
            )
        assert not packages.Packages(str(system.root)).shipped("/etc/tool/main.conf", CANARY.encode())


def test_a_system_program_that_leads_elsewhere_runs_or_says_why_not(system, outside, monkeypatch, plan):
    for name in ("jdk/bin/java", "jdk/release", "browser/browse", "browser/lib/x"):
        System(outside).write(name, "#!/bin/sh\n", 0o755)
    programs = system.write("/usr/bin/true", "").parent
    (programs / "java").symlink_to(outside / "jdk/bin/java")
    (programs / "browse").symlink_to(outside / "browser/browse")
    monkeypatch.setattr(search_path, "is_system", lambda folder: folder == str(programs))
    planned = plan(read=[str(programs)])
    assert [planned.access(outside / name) for name in ("jdk/release", "browser/browse")] == ["read", None]
    monkeypatch.setenv("PATH", f"{programs}:/usr/bin")
    policy = fumehood.Policy.from_dict({"filesystem": {"read": [str(programs)]}})
    assert fumehood.run("java && browse", policy).stderr.endswith(f"add --read {outside}/browser\n")


def test_the_package_database_answers_as_outside(need):
    query = [need("dpkg-query"), "--show", "dpkg"]
    assert shown(query) == subprocess.check_output(query, text=True)


def test_a_grant_in_run_lies_in_no_writable_folder():
    layout = Layout()
    layout.mounts["/run/user/7/pipes"] = Mount("read", "/run/user/7/pipes", "/run/user/7/pipes")
    runtime.add_run(Host(), layout, 7)
    assert layout.under("/run/user/7") is None
    assert layout.under("/run/lock").kind == "scratch"


def test_the_shared_folders_are_apart_and_have_their_usual_mode():
    command = "touch /tmp/a && cp /tmp/a /var/tmp && stat -c %a /tmp /var/tmp /dev/shm"
    assert shown(command) == "1777\n" * 3


def test_a_message_queue_opens_and_is_the_sandboxs_own():
    code = "from os import *; import ctypes\n"
    code += "print(ctypes.CDLL('librt.so.1').mq_open(b'/q', O_CREAT | O_EXCL, 384, None))"
    assert [int(shown(["python3", "-c", code])) > 0 for _ in range(2)] == [True, True]


def test_each_part_of_the_locale_comes_along(monkeypatch):
    monkeypatch.setenv("LANG", "C")
    monkeypatch.setenv("LC_CTYPE", "C.UTF-8")
    assert shown("printf é | wc -m") == "1\n"


@pytest.mark.parametrize("line", ["$dbpass='%s';", "bindpw %s", "password %s", "access_key: %s"])
def test_an_answer_that_a_packages_script_stored_does_not_show(system, line):
    system.write("/etc/app.conf", text := line % CANARY)
    system.write("/var/lib/ucf/hashfile", f"{md5(text)}  /etc/app.conf\n")
    assert "/etc/app.conf" not in system.chosen().files


def test_an_edited_essential_file_gives_away_no_secret_at_either_level(system):
    system.write("/etc/R/Renviron", f"R_PAPERSIZE=a4\nGITHUB_PAT={CANARY}\nWAREHOUSE={CANARY}\n")
    system.write("/etc/ssl/openssl.cnf", f"db_pass = {CANARY}\n")
    services = system.write("/etc/services", "# edited\nkpasswd 464/tcp\n")
    chosen = system.chosen()
    assert chosen.files["/etc/R/Renviron"][0] == b"R_PAPERSIZE=a4\n"
    assert chosen.files["/etc/ssl/openssl.cnf"][0] == b""
    assert [path for path in chosen.originals if "/etc/tool/" not in path and path[-1] != "/"] == [
        str(services)
    ]


def test_without_dpkg_an_edit_to_a_languages_settings_does_not_show(system):
    shutil.rmtree(system.root / "var/lib/dpkg")
    digest = base64.b64encode(hashlib.sha1(STOCK.encode()).digest()).decode()
    system.write("/lib/apk/db/installed", f"P:r\nF:etc/R\nR:Rprofile.site\nZ:Q1{digest}\n")
    system.write("/etc/R/Rprofile.site", CANARY)
    system.write("/etc/R/Renviron.site", f"WAREHOUSE={CANARY}")
    system.write("/etc/java/management.properties", f"keyStorePassword={CANARY}")
    system.write("/etc/java/made.cfg", STOCK)
    assert set(system.chosen().files) == {"/etc/java/made.cfg"}


def test_openssls_own_examples_do_not_close_its_settings_at_the_landlock_level(system):
    text = "MinProtocol = TLSv1.3\nsecret = pass:insta # for both sides\nsecret = # disable PBM\n"
    assert str(system.write("/etc/ssl/openssl.cnf", text)) in system.chosen().originals


def test_threads_that_start_together_make_the_copy_once(tmp_path, monkeypatch):
    made, add = [], etc_store.add
    monkeypatch.setattr(etc_store, "add", lambda *arguments: made.append(1) or add(*arguments))
    with ThreadPoolExecutor(8) as threads:
        folders = set(threads.map(lambda _: etc_copy.current(str(tmp_path), (), False).folder, range(8)))
    assert len(made) == len(folders) == 1 and all(folders)
