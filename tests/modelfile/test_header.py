import os
import random
import struct
import tracemalloc

import gguf
import pytest

from pyllama.errors import ModelError
from pyllama.modelfile import open_model
from tests.support.gguf_files import write_gguf


def add_keys(writer):
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        getattr(writer, f"add_{kind}")(kind, 100 if kind[0] == "u" else -100)
    writer.add_float32("float32", 0.25)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_array("words", ["é", "", "日本"])
    writer.add_array("flags", [True, False])
    writer.add_array("numbers", [1.5, -2.0])


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", prepare=add_keys)[0]


def refusal(path):
    with pytest.raises(ModelError) as caught:
        open_model(path)
    message = str(caught.value)
    assert str(path) in message and "; " in message and "\n" not in message
    return message


@pytest.mark.parametrize("alignment", [32, 256])
def test_agrees_with_the_gguf_package(tmp_path, alignment):
    (path,) = write_gguf(tmp_path / "m.gguf", prepare=lambda w: (add_keys(w), w.add_custom_alignment(alignment)))
    model, reader = open_model(path), gguf.GGUFReader(path)
    expected = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert repr(model.metadata) == repr(expected)  # so that the types agree too
    assert [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in model.tensors.values()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in reader.tensors
    ]
    assert (model.path, model.paths, model.size, model.parameters) == (path, (path,), 2 * 384 + 2 * 102, 4 * 96)


def test_version_2_has_the_same_layout(path):
    expected, data = open_model(path), path.read_bytes()
    path.write_bytes(data[:4] + struct.pack("<I", 2) + data[8:])
    assert open_model(path) == expected
    assert [tensor.data_offset for tensor in gguf.GGUFReader(path).tensors] == [
        t.offset for t in expected.tensors.values()
    ]


def test_a_large_vocabulary_without_tensors(tmp_path):
    tokens = [f"Ġtoken{i}" for i in range(200_000)]
    (path,) = write_gguf(tmp_path / "m.gguf", tensors=0, prepare=lambda writer: writer.add_token_list(tokens))
    assert open_model(path).metadata["tokenizer.ggml.tokens"] == tokens


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b'\x10\0\0\0\0\0\0\0{"a":', "safetensors"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (bytes(100), "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
    ],
)
def test_other_kinds_of_file_are_named(path, content, cause):
    path.write_bytes(content)
    assert cause in refusal(path)


def test_paths_that_are_not_files(tmp_path, path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    assert "does not exist" in refusal(tmp_path / "absent.gguf")
    assert "is a folder" in refusal(tmp_path)
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "link to a file that is gone" in refusal(tmp_path / "link")
    assert "Not a directory" in refusal(path / "inside")


def test_a_cut_at_every_byte(path):
    last = open_model(path).tensors["t3"]
    os.truncate(path, last.offset + last.nbytes)
    assert open_model(path).tensors["t3"] == last  # only padding is gone
    for size in range(last.offset + last.nbytes - 1, 0, -1):
        os.truncate(path, size)
        assert "cut short" in refusal(path)


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "cause"),
    [
        (b"GGUF", 4, "Q", 1 << 60, "tensors, and the limit"),
        (b"GGUF", 12, "Q", 1 << 60, "keys, and the limit"),
        (b"GGUF", 20, "Q", 1 << 40, "bytes in a name"),
        (b"general.architecture", 0, "I", 13, "unknown value type 13"),
        (b"general.architecture", 4, "Q", 2**64 - 1, "header would take"),
        (b"general.architecture", 4, "Q", 100 << 20, "cut short"),
        (b"words", 4, "I", 9, "nested arrays"),
        (b"words", 8, "Q", 1 << 33, "entries in 'words'"),
        (b"numbers", 8, "Q", 4_000_000, "cut short"),
        (b"float64", -2, "2s", b"32", "'float32' appears twice"),
        (b"\0t1", -1, "c", b"0", "repeats the tensor 't0'"),
        (b"\0t1", 0, "I", 1 << 31, "dimensions"),
        (b"\0t1", 4, "Q", 33, "type Q8_0 cannot have"),
        (b"\0t1", 12, "Q", 0, "type Q8_0 cannot have"),
        (b"\0t3", 12, "Q", 1 << 62, "would end at byte"),
        (b"\0t1", 20, "I", 212, "as Q4_K_R4, which only ik_llama.cpp reads; get a file made for llama.cpp, such as"),
        (b"\0t1", 20, "I", 139, "type IQ4_K cannot have"),
        (b"\0t1", 20, "I", 1000, "unknown type 1000"),
        (b"\0t1", 24, "Q", 1 << 63, "would end at byte"),
        (b"\0t1", 24, "Q", 385, "not a multiple of 32"),
        (b"\0t1", 24, "Q", 32, "overlaps"),
    ],
)
def test_an_absurd_field_is_named_and_costs_little_memory(path, after, skip, code, value, cause):
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    tracemalloc.start()
    try:
        assert cause in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("alignment", [0, 48])
def test_an_impossible_alignment(tmp_path, alignment):
    (path,) = write_gguf(tmp_path / "m.gguf", prepare=lambda writer: writer.add_uint32("general.alignment", alignment))
    assert "power of two" in refusal(path)


def test_random_damage_is_refused_or_stays_inside_the_file(path):
    original, rng, refused = path.read_bytes(), random.Random(0), 0
    header_size = open_model(path).tensors["t0"].offset
    with path.open("r+b", buffering=0) as file:
        for _ in range(2000):
            data = bytearray(original)
            data[rng.randrange(header_size)] = rng.choice([0, 1, 8, 9, 255, rng.randrange(256)])
            os.pwrite(file.fileno(), data, 0)
            try:
                assert all(t.offset + t.nbytes <= len(data) for t in open_model(path).tensors.values())
            except ModelError:
                refused += 1
    assert refused > 500
