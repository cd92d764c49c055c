"""The layout of the shared memory."""

from rpc_server.wire.protocol import Layout, field


def test_each_field_follows_the_one_before_it_at_its_alignment():
    class First(Layout):
        WORD = field()
        TEXT = field(13)
        END_OF_TEXT = field(0)
        NEXT = field()
        LINE = field(16, align=64)
        BYTES = field(0, align=64)

    class Second(Layout):
        WORD = field()

    assert [*First.__members__.values(), Second.WORD] == [0, 8, 24, 24, 64, 128, 0]
