import json

from hypothesis import given, settings
from hypothesis import strategies as st

from gymwright.ors import sse, wire

awkward = st.text(st.sampled_from(' \t\n\r\\"x:é\u2028\u3000😀\ud800'), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None)
@given(awkward, st.integers(1, 3000), st.integers(1, 5000))
def test_a_result_survives_any_cut_and_any_stripping(unit, repeats, read_size):
    stream = b"".join(sse.result_events(wire.encode({"text": unit * repeats})))
    parser = sse.EventParser()
    events = [e for at in range(0, len(stream), read_size) for e in parser.feed(stream[at : at + read_size])]
    assert [name for name, _ in events] == ["chunk"] * (len(events) - 1) + ["end"]
    assert all(len(data) <= sse.CHUNK_SIZE for _, data in events)
    assert json.loads("".join(data.decode().strip() for _, data in events)) == {"text": unit * repeats}


def test_the_parser_strips_one_space_and_takes_either_line_ending():
    stream = (
        b": ping\r\n\r\nevent:chunk\ndata:   a \n\nevent: error\r\ndata: one\r\ndata:two\r\nid: 3\r\n\r\n"
    )
    assert list(sse.EventParser().feed(stream)) == [("chunk", b"  a "), ("error", b"one\ntwo")]


def test_metadata_that_json_lacks_is_still_sent():
    import numpy

    value = {"nan": float("nan"), "array": numpy.arange(2), "scalar": numpy.int64(3), "set": {1}}
    assert json.loads(wire.encode(value)) == {"nan": None, "array": [0, 1], "scalar": 3, "set": [1]}
