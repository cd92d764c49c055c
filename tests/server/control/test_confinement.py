"""No path leads out of a shared server's root."""

import contextlib
import errno
import os

import pytest
import servers

import gpufs
from rpc_server.wire.protocol import O_NOSYNC, Op

NEW_FILE = os.O_RDWR | os.O_CREAT


@pytest.fixture
def root(tmp_path):
    """With a folder `outside` beside it."""
    for folder, text in (("root/inner", "inside"), ("outside", "secret")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "f").write_text(text)
    return tmp_path / "root"


def outside(root):
    return {path.name: path.read_text() for path in (root.parent / "outside").iterdir()}


def every_call(client, path):
    return [
        client.open(path + b"/f"),
        client.open(path + b"/new", NEW_FILE),
        client.open(path + b"/scratch", NEW_FILE | O_NOSYNC),
        client.on_path(Op.LIST, path),
        client.on_path(Op.MKDIR, path + b"/d"),
        client.on_path(Op.RENAME, b"inner/f", path + b"/taken"),
        client.on_path(Op.RENAME, path + b"/f", b"taken"),
        client.on_path(Op.UNLINK, path + b"/f"),
    ]


def test_no_call_leaves_by_dots_or_by_a_link(serve, connect, root):
    target = root.parent / "outside"
    links = {"relative": "../outside", "absolute": target, "chain": "relative", "up": "..", "here": "."}
    for name, to in (links | {"magic": f"/proc/self/root{target}", "dangling": "../outside/new"}).items():
        (root / name).symlink_to(to)
    client = connect(root, server=serve(root).address)
    ways = "../outside", "inner/../../outside", target, "relative", "absolute", "chain", "up/outside", "magic"
    for path in (*ways, "here/../outside"):
        assert every_call(client, os.fsencode(path)) == [-errno.EXDEV] * 8, path
    assert client.open(b"dangling", NEW_FILE) == -errno.EXDEV
    for path in (b"relative/", b"relative/.", b"here/..", b"dangling/"):
        assert max(client.on_path(op, path, b"taken") for op in (Op.UNLINK, Op.RENAME, Op.MKDIR)) < 0
    with pytest.raises(OSError, match="cross-device"):
        client.call("find", b"relative/f")
    assert client.on_path(Op.UNLINK, b"relative") == 0
    assert outside(root) == {"f": "secret"}


def test_links_that_stay_inside_are_followed_even_from_a_mounts_own_folder(serve, connect, root):
    (root / "mine").mkdir()
    (root / "mine/link").symlink_to("../inner/f")
    client = connect(root / "mine", server=serve(root).address)
    assert [client.contents(b"link"), client.contents(b"../inner/f")] == [b"inside", -errno.EXDEV]


def test_a_mounts_root_must_be_inside_the_servers(serve, root):
    (root / "link").symlink_to("../outside")
    address = serve(root).address
    for folder in (root.parent, root / "link"):
        with pytest.raises(OSError, match="not inside the server's") as raised:
            gpufs.mount(folder, server=address, device="sim")
        assert raised.value.errno == errno.EXDEV


def test_a_mount_follows_its_folder_through_a_rename_but_not_out_of_the_root(serve, connect, root):
    client = connect(root / "inner", server=serve(root).address)
    (root / "inner").rename(root / "moved")
    (root / "inner").mkdir()
    assert client.contents(b"f") == b"inside"
    (root / "moved").rename(root.parent / "moved")
    assert client.contents(b"f") == -errno.EXDEV


def test_a_forged_name_table_reopens_nothing_outside(serve, connect, root):
    owner = connect(root.parent)
    forged = owner.shared.names.get(owner.open(b"outside/f"))
    (root / "link").symlink_to("../outside/f")
    client = connect(root, server=serve(root).address)
    client.call("halt", 20)
    for inode, path in enumerate((b"../outside/f", b"link")):
        client.shared.names.put(inode, forged._replace(path=path))
    client.start(held=[0, 1])
    assert client.read([(0, 0, 9), (1, 0, 9)]) == [-errno.ESTALE] * 2


@contextlib.contextmanager
def swapping(first, second):
    process = servers.fork(servers.swap_for_ever, first, second)
    try:
        yield
    finally:
        process.kill()
        process.join()


def race(client, root, rounds):
    """While a folder and a link to the outside change places. It goes on until it has met each often enough."""
    (root / "link").symlink_to("../outside")
    seen = {b"inside": 0, -errno.EXDEV: 0}
    with swapping(root / "inner", root / "link"):
        while min(seen.values()) < rounds:
            found = client.contents(b"inner/../inner/f" if sum(seen.values()) % 2 else b"inner/f")
            assert found != b"secret", "it got out"
            seen[found if found in seen else -errno.EXDEV] += 1
            client.on_path(Op.MKDIR, b"inner/d")
            client.on_path(Op.RENAME, b"inner/d", b"inner/e")


def test_no_call_leaves_by_a_rename_race(serve, connect, root):
    race(connect(root, server=serve(root).address), root, 300)
    assert outside(root) == {"f": "secret"}


def test_that_race_beats_a_server_that_checks_a_path_before_it_uses_it(serve, connect, root):
    with pytest.raises(AssertionError, match="it got out"):
        race(connect(root, server=serve(root, store=servers.unconfined).address), root, 100_000)
