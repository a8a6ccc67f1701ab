"""Snapshots of a sandbox whose root is an image."""

import images
import pytest

from fumehood import Policy, PolicyError, Sandbox
from fumehood.environment import layers, merging
from fumehood.environment.snapshots import records

FILES = {f"srv/{name}": name for name in ("gone/file", "remade/old", "edited", "deleted", "tofolder", "same")}
CHANGES = """
cd /srv; rm -r gone remade deleted tofolder; mkdir -p remade tofolder/x made/closed; echo new > remade/new
echo more >> edited; echo 1 > made/a; ln made/a made/b; ln -s /etc/passwd made/link; mkfifo made/pipe
echo locked > made/closed/file; chmod 0 made/closed/file; chmod 500 made/closed; truncate -s 10G made/sparse
echo home > ~/file; echo tmp > /tmp/file; echo work > /workspace/file
"""
LATER = """
cd /srv; chmod -R u+rwx made; rm -r made/closed made/b remade ~/file same
mkdir gone remade; echo x > gone/other
echo again > deleted; mv made moved; rm /etc/hosts; echo 2 > /workspace/file
"""
LISTING = """
cd /; find srv root tmp workspace ! -type d | sort | xargs stat -c '%n %F %a %s %Y'
find srv -type d | sort | xargs stat -c '%n %a'
find srv root tmp workspace -type f -size -9 | sort | xargs cat 2>/dev/null; cat /etc/hosts
"""


@pytest.fixture
def policy(tmp_path):
    return Policy.from_dict({"environment": {"image": images.busybox(tmp_path / "image", FILES)}})


def out(box, command):
    result = box.run(command)
    assert not result.stderr
    return result.stdout


def test_root_goes_back_and_forth_and_into_forks(policy):
    with Sandbox(policy) as box:
        states = []
        for change in ("true", CHANGES, LATER.replace("rm /etc/hosts;", "")):
            out(box, change)
            states.append((box.snapshot(), out(box, LISTING)))
        for snapshot, listing in (states[1], states[0], states[2], states[0], states[1]):
            box.restore(snapshot)
            assert out(box, LISTING) == listing
            with box.fork() as other:
                assert out(other, LISTING) == listing
        assert out(box, "echo 3 > /srv/made/a; cat /srv/made/b") == "3\n"
        out(box, LATER)
        box.restore(states[1][0])
        assert out(box, LISTING) == states[1][1]
    with Sandbox(snapshot=states[2][0]) as later:  # the snapshot brings its image
        assert out(later, LISTING) == states[2][1]
        later.restore(states[1][0])
        assert out(later, LISTING) == states[1][1]
    hiding = policy.merged({"filesystem": {"hide": ["/srv/made/a"]}})
    with Sandbox(hiding, snapshot=states[1][0]) as masked:
        assert masked.run("cat /srv/made/a").stdout == ""
        with pytest.raises(PolicyError, match="no mask on"):
            masked.restore(states[2][0])
    with Sandbox() as bare, pytest.raises(PolicyError, match="has the image"):
        bare.restore(states[0][0])


def test_long_chain_copies_only_changes_and_forks_copy_nothing(policy, fumehood_home, eventually):
    state = str(fumehood_home)
    with Sandbox(policy) as box:
        out(box, "head -c 3000000 /dev/urandom > /srv/large")
        eventually(lambda: box.snapshot().size < 100_000)  # a file as new as the clock's tick is saved again
        chain = []
        for number in range(2 * merging.MAX_STACK):
            out(box, f"echo {number} > /srv/n{number}; rm -f /srv/n{number - 2}")
            chain.append(box.snapshot())
        assert all(snapshot.size < 100_000 for snapshot in chain)
        assert len(records.load(state, chain[-1].id).base.layers) <= merging.MAX_STACK
        box.restore(chain[3])
        assert out(box, "cat /srv/n*") == "2\n3\n"
        assert box.snapshot().size < 100_000
    before = layers.listed(state)
    with Sandbox(policy, snapshot=chain[-1]) as first, Sandbox(policy, snapshot=chain[-1]) as second:
        assert out(first, "cat /srv/n*; echo changed > /srv/large").split() == [
            str(len(chain) - n) for n in (2, 1)
        ]
        assert out(second, "wc -c < /srv/large") == "3000000\n"
        assert set(layers.listed(state)) <= set(before)
