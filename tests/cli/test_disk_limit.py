import json

from fumehood import Store


def test_the_flag_stops_a_writer_and_the_run_says_why(fh, workspace):
    done = fh("--disk", "4MiB", "--", "sh", "-c", "head -c 8M /dev/zero > f; sleep 50; touch after")
    assert done.returncode == 137
    assert "over its limit of 4MiB" in done.stderr and "--disk" in done.stderr
    assert not (workspace / "after").exists()
    finish = next(event for event in Store().events("last") if event["type"] == "exec.finish")
    assert finish["limits"]["disk"] == {"value": 4 << 20, "mechanism": "polled", "hit": True}


def test_explain_names_the_mechanism(cli):
    default, off = (json.loads(cli("explain", "--json", *flags).stdout) for flags in ((), ("--disk", "none")))
    assert default["limits"]["disk"]["mechanism"] == "polled"
    assert (off["limits"]["disk"]["value"], off["limits"]["disk"]["mechanism"]) == (None, "none")


def test_a_forgotten_unit_is_refused(fh):
    done = fh("--disk", "10", "--", "true")
    assert done.returncode == 125
    assert "1MiB" in done.stderr and "--disk" in done.stderr
