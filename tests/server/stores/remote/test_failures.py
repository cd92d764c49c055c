"""Remotes that refuse, stumble, misbehave or say nothing."""

import errno
import gzip
import itertools
import time

import pytest
from buckets import Bucket
from support import random_bytes, wait_until
from websites import cut_short, dead_endpoint, hang_up, ignore_range, s3_error, status

from rpc_server.stores.remote.failures import refusal
from rpc_server.wire.protocol import Op, Slot

DATA = random_bytes(100_000).tobytes()
OFFSET, LENGTH = 30_000, 20_000
WANTED = DATA[OFFSET : OFFSET + LENGTH]
SHORT_S = 0.5


@pytest.fixture(params=["http", "s3"])
def connect(request, site, reach):
    """A client of `site`, which has the file "f". To S3's client, it is an endpoint with the bucket "data"."""
    site.put("f", DATA)
    if request.param == "http":
        return lambda **changes: reach(site.url, **changes)
    return lambda **changes: reach("s3://data", site.as_s3, **changes)


def impatient(connect):
    """A client with a short timeout, past its first open. That sets up S3's client, which may take longer."""
    client = connect(timeout_s=SHORT_S)
    wait_until(lambda: client.open(b"f") >= 0)
    return client


def read(client, inode):
    return client.read([(inode, OFFSET, LENGTH)])[0]


def shifted(by):
    return lambda exchange: exchange.give(range(exchange.span.start + by, exchange.span.stop + by))


def fewer_bytes(exchange):
    exchange.give(exchange.span[:3000])


def cut_short_with_no_length(exchange):
    exchange.headers["Content-Length"] = None
    cut_short(exchange)


def whole_but_cut_short(exchange):
    ignore_range(exchange)
    exchange.sent_bytes = OFFSET + 5000


def whole_with_the_ranges_header(exchange):
    exchange.body = exchange.data


def whole_with_the_ranges_header_and_no_length(exchange):
    exchange.body, exchange.headers["Content-Length"], exchange.sent_bytes = exchange.data, None, len(exchange.data)


def backwards_range(exchange):
    whole_with_the_ranges_header_and_no_length(exchange)
    exchange.headers["Content-Range"] = f"bytes {exchange.span.start}-{exchange.span.start - 1}/{len(exchange.data)}"


def unlabelled_range(exchange):
    del exchange.headers["Content-Range"]


def range_as_if_whole(exchange):
    unlabelled_range(exchange)
    exchange.status = 200


def compressed(exchange):
    exchange.body, exchange.headers["Content-Encoding"] = gzip.compress(exchange.body), "gzip"


def no_body(exchange):
    exchange.sent_bytes = 0


def test_passing_faults_are_tried_again(connect, site):
    for faults in ([status(429), status(500)], [status(503, Retry_After="0"), status(502)], [hang_up] * 3):
        client = connect()
        site.faults = faults.copy()
        inode = client.open(b"f")
        assert not site.faults
        site.faults = faults.copy()
        assert read(client, inode) == WANTED
        assert not site.faults


def test_a_fault_that_lasts_gives_eio_after_few_tries_and_is_then_forgotten(connect, site):
    client = impatient(connect)
    inode = client.open(b"f")
    site.always = status(503)
    assert read(client, inode) == -errno.EIO
    assert len(site.reads) < 10
    assert client.open(b"f") == -errno.EIO
    site.always = None
    assert read(client, inode) == WANTED


def test_a_pause_that_would_outlast_the_timeout_is_not_cut_short(connect, site):
    client = connect()
    inode = client.open(b"f")
    site.faults = [status(429, Retry_After="3600")]
    assert read(client, inode) == -errno.EIO
    asked = len(site.log)
    assert (read(client, inode), client.open(b"f"), client.names(b".")) == (-errno.EIO,) * 3
    assert (len(site.reads), len(site.log)) == (1, asked)


def test_a_pause_that_is_longer_than_the_tries_would_last_is_waited_out(site, reach):
    site.put("f", DATA)
    client, times_s = reach(site.url, timeout_s=3), []
    inode = client.open(b"f")
    site.faults = [lambda exchange: (times_s.append(time.monotonic()), status(503, Retry_After="2.01")(exchange))]
    site.always = lambda exchange: times_s.append(time.monotonic())
    assert read(client, inode) == WANTED
    assert times_s[1] - times_s[0] >= 2


@pytest.mark.parametrize(
    "headers, pause_s",
    [
        ({"retry-after": " 7 "}, 7),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:44 GMT", "date": "Sun, 06 Nov 1994 08:49:37 GMT"}, 7),
        ({"retry-after": "Sun Nov  6 08:49:44 1994", "date": "Sunday, 06-Nov-94 08:49:37 GMT"}, 7),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:44 GMT"}, 0),
        ({"ratelimit": '"resolvers";r=0;t=7'}, 7),
        ({"ratelimit": '"resolvers";r=5;t=7'}, 0),
        ({"retry-after": "soon"}, 0),
        ({"retry-after": "-1"}, 0),
    ],
)
def test_a_pause_is_understood_in_each_form(headers, pause_s):
    assert refusal(429, headers, None).pause_s == pause_s


def test_s3s_error_code_counts_for_more_than_its_status(connect, site):
    client = connect()
    site.faults = [s3_error(400, "RequestTimeout")] * 3
    inode = client.open(b"f")
    site.faults = [s3_error(400, "RequestTimeout")] * 2
    assert read(client, inode) == WANTED
    site.always = s3_error(400, "ExpiredToken")
    assert (client.open(b"f"), *client.read([(inode, 90_000, 1)])) == (-errno.EACCES,) * 2


def test_an_object_whose_ranges_are_all_refused_is_not_taken_for_empty(site, reach):
    client = reach(site.url)
    for headers in ({"Content_Range": f"bytes */{len(DATA)}"}, {"Content_Range": "bytes */0"}, {}):
        site.always = lambda exchange, headers=headers: exchange.span and status(416, **headers)(exchange)
        site.put("f", DATA)
        assert client.open(b"f") == -errno.EIO
    site.put("f", b"")  # S3 says no more of an empty one.
    assert client.contents(b"f") == b""


def test_a_body_that_is_not_its_range_is_refused_though_its_length_is_not_stated(connect, site):
    client = impatient(connect)
    inode = client.open(b"f")
    for site.always in (whole_with_the_ranges_header_and_no_length, backwards_range):
        assert read(client, inode) == -errno.EIO


def test_a_refusal_is_final(connect, site):
    client = connect()
    inode = client.open(b"f")
    for code, number in ((401, errno.EACCES), (403, errno.EACCES), (400, errno.EIO)):
        site.faults = [status(code)]
        assert read(client, inode) == -number
    site.faults = [status(403)]
    assert client.open(b"f") == -errno.EACCES
    assert read(client, inode) == WANTED


def test_a_bucket_that_is_not_there_has_no_files(reach):
    bucket = Bucket()
    assert reach(f"s3://not-{bucket.name}", bucket.options).open(b"f") == -errno.ENOENT


def test_honest_but_odd_replies_give_the_right_bytes(connect, site):
    repeated = [[fault] * 3 for fault in (ignore_range, cut_short, cut_short_with_no_length, fewer_bytes)]
    for faults in (*repeated, [shifted(-100)], [whole_but_cut_short] * 2):
        client, site.faults = connect(), []
        inode = client.open(b"f")
        site.faults = faults.copy()
        assert read(client, inode) == WANTED, faults[0]


def test_replies_that_cannot_be_believed_give_errors_and_leave_nothing_cached(connect, site):
    client = impatient(connect)
    for fault in (shifted(1), whole_with_the_ranges_header, unlabelled_range, range_as_if_whole, compressed, no_body):
        site.always = None
        inode = client.open(b"f")
        site.always = fault
        assert read(client, inode) in (-errno.EIO, -errno.ESTALE, -errno.EOPNOTSUPP), fault
    site.always = None
    assert read(client, client.open(b"f")) == WANTED


def test_a_range_that_is_sent_as_if_whole_is_not_taken_for_the_size(site, reach):
    site.put("f", DATA)
    site.always = lambda exchange: exchange.span and range_as_if_whole(exchange)
    assert reach(site.url).open(b"f") == -errno.EOPNOTSUPP
    site.put("f", b"x")
    assert reach(site.url).contents(b"f") == b"x"


def test_a_change_between_two_tries_at_one_block_gives_estale(connect, site):
    def cut_short_and_change(exchange):
        cut_short(exchange)
        site.put("f", DATA[::-1])

    client = connect()
    inode = client.open(b"f")
    site.faults = [cut_short_and_change]
    assert client.read([(inode, 8192, 4096)]) == [-errno.ESTALE]


def test_a_silent_request_is_made_again(site, reach):
    site.put("f", DATA)
    client = reach(site.url, timeout_s=2)
    inode = client.open(b"f")
    site.faults = [site.silence]
    assert read(client, inode) == WANTED


def test_a_silent_remote_holds_up_neither_a_hit_nor_a_halt(connect, site):
    client = connect(timeout_s=600)
    inode = client.open(b"f")
    hit, miss = [(inode, 0, 100)], [(inode, OFFSET, LENGTH)]
    client.read(hit)
    site.always, asked = site.silence, len(site.log)
    client.send(miss, 1)
    client.stage_paths(1, b"f")
    client.submit(1, Op.OPEN, 0, 0, 1)
    wait_until(lambda: len(site.log) >= asked + 2)
    assert client.read(hit) == [DATA[:100]]
    assert client.call("halt", 10)
    assert client.receive(miss, 1) == [client.field(1, Slot.RESULTS)] == [-errno.ECANCELED]
    site.always = None
    client.start(held=[inode])
    assert read(client, inode) == WANTED


def test_a_dead_endpoint_gives_eio(reach):
    with dead_endpoint() as url:
        web = reach(url, timeout_s=SHORT_S)
        s3 = reach("s3://data", {"key": "dummy", "secret": "dummy", "endpoint_url": url}, timeout_s=SHORT_S)
        for client, call in itertools.product((web, s3), ("open", "names")):
            assert getattr(client, call)(b"f") == -errno.EIO
