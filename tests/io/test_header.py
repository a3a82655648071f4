"""The header parser, with the safetensors library as its judge."""

import pytest
import safetensors

from moeconv.formats.dtypes import BITS
from moeconv.io import header
from tests.checkpoint.judges import framed, judge_header


def tensor(dtype='"U8"', shape="4", offsets="0,4", name="a", more=""):
    return f'"{name}":{{"dtype":{dtype},"shape":[{shape}],"data_offsets":[{offsets}]{more}}}'


def file(*members, size=None, around="{%s}"):
    return framed((around % ",".join(members)).encode(errors="surrogatepass"), size)


VALID = {
    "no tensors": file(),
    "a scalar": file(tensor('"F32"', "")),
    "empty tensors at one offset": file(tensor(), tensor(shape="0,3", offsets="4,4", name="b")),
    "out of order": file(tensor(offsets="4,8"), tensor(name="b")),
    "white space": file(tensor(), around=" \n{%s}\t\r "),
    "null metadata": file('"__metadata__":null'),
    "an escaped emoji": file(tensor(name=r"\ud83d\ude00")),
    "a backslash before ud800": file(tensor(name=r"\\ud800")),
    "-0 in a name": file(tensor(name="[-0]")),
    **{d: file(tensor(f'"{d}"', "8", f"0,{bits}")) for d, bits in BITS.items()},
}
INVALID = {
    "a gap": file(tensor(offsets="1,5")),
    "an overlap": file(tensor(), tensor(offsets="2,6", name="b")),
    "offsets backwards": file(tensor(offsets="4,0"), size=4),
    "a negative offset": file(tensor(offsets="-4,0")),
    "trailing data": file(tensor(), size=5),
    "too little data": file(tensor(), size=3),
    "half a byte": file(tensor('"F4"', "3", "0,1")),
    "an unknown dtype": file(tensor('"u8"')),
    "a list as dtype": file(tensor("[]")),
    "negative axes": file(tensor(shape="-2,-2")),
    # Python holds these equal to integers, and a cache would too.
    "minus zero": file(tensor(offsets="-0,4")),
    "true after 1": file(tensor(shape="1,4"), tensor(shape="true,4", offsets="4,8", name="b")),
    "4.0 after 4": file(tensor(), tensor(shape="4.0", offsets="4,8", name="b")),
    "overflow before a zero": file(tensor(shape=f"{2**40},{2**40},0", offsets="0,0")),
    "a number in the metadata": file('"__metadata__":{"a":1}'),
    "NaN in a further field": file(tensor(more=',"x":NaN')),
    "a field twice": file(tensor(more=',"dtype":"U8"'), size=4),
    "metadata twice": file('"__metadata__":{}', '"__metadata__":{}', tensor()),
    "a comma after the metadata": file('"__metadata__":{"a":"b"},'),
    "a comma within the metadata": file('"__metadata__":{"a":"b",}', tensor()),
    "a tensor as the metadata": file(tensor(name="__metadata__"), size=4),
    "a first half of a pair": file(tensor(name=r"\ud83dx")),
    "a second half of a pair": file(tensor(name=r"\\ud83d\uDE00")),
    "a raw surrogate": file(tensor(name="\ud800")),
    "a byte-order mark": file(around="\ufeff{%s}"),
    "UTF-16": framed("{}".encode("utf-16-le")),
    "padded with zeros": file(around="{%s}\0"),
    "deep": file('"a":' + "[" * 100_000),
    "a vast length": b"\xff" * 8 + b"{}",
    "seven bytes": bytes(7),
}
# The library takes these. They are ambiguous, or pass a limit.
VALID_BUT_REFUSED = {
    "a name twice": file(tensor(), tensor('"I8"')),
    "a further field": file(tensor(more=',"strides":[1]'), size=4),
    "fields as a list": file('"a":["U8",[4],[0,4]]'),
    "nine axes": file(tensor(shape="1,1,1,1,1,1,1,1,4")),
    "a long name": file(tensor(name="a" * 1025)),
    "a vast empty tensor": file(tensor(shape=f"0,{2**60}", offsets="0,0")),
}


@pytest.mark.parametrize("name", VALID)
def test_a_valid_file_has_the_librarys_tensors(name, tmp_path):
    assert judge_header(tmp_path, VALID[name])


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_file_is_refused_by_both(name, tmp_path):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(INVALID[name])
    assert not judge_header(tmp_path, INVALID[name])


@pytest.mark.parametrize("name", VALID_BUT_REFUSED)
def test_a_valid_file_is_refused_only_for_a_stated_reason(name, tmp_path):
    assert safetensors.deserialize(VALID_BUT_REFUSED[name])
    assert not judge_header(tmp_path, VALID_BUT_REFUSED[name])


def test_the_judge_objects_to_a_parser_that_is_too_lax_or_too_strict(monkeypatch, tmp_path):
    monkeypatch.setitem(BITS, "U24", 24)
    with pytest.raises(AssertionError, match="accepted what the library refuses"):
        judge_header(tmp_path, file(tensor('"U24"', "1", "0,3")))
    monkeypatch.delitem(BITS, "U8")
    with pytest.raises(AssertionError, match="refused a valid file"):
        judge_header(tmp_path, file(tensor(shape="77", offsets="0,77")))


def test_a_written_header_is_valid_and_starts_the_data_on_a_page():
    start = header.build_header({"é": ("F32", ()), "b": ("U8", (2, 3))})
    found = {
        name: (t["dtype"], t["shape"]) for name, t in safetensors.deserialize(start + bytes(10))
    }
    assert found == {"é": ("F32", []), "b": ("U8", [2, 3])}
    assert len(start) % 4096 == 0


@pytest.mark.parametrize("sizes", [[], [0], [9, 1, 0, 90, 10**12], [7] * 300], ids=len)
def test_a_files_size_is_known_without_its_header(sizes):
    """A name grows byte by byte past the end of a page, so an error of one byte shows."""
    tensors = {f'é"{n}': ("U8", (size,)) for n, size in enumerate(sizes)}
    assert header.file_size(tensors) == len(header.build_header(tensors)) + sum(sizes)
    room = header.build_header(tensors)[-4096:].count(b" ")
    for length in range(max(room - 100, 0), room):
        longer = tensors | {"x" * length: ("F32", ())}
        assert header.file_size(longer) == len(header.build_header(longer)) + sum(sizes) + 4
