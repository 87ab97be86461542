import os

import numpy as np
import pytest

from pyllama.errors import ModelError
from pyllama.modelfile import open_model
from tests.support.gguf_files import values_of, write_gguf


@pytest.fixture
def shards(tmp_path):
    return write_gguf(tmp_path / "mes modèles" / "très gros.gguf", tensors=6, per_shard=2)


def assert_whole(first, paths):
    model = open_model(first)
    assert model.paths == tuple(paths)
    assert model.metadata["general.architecture"] == "test"
    assert [np.round(values_of(tensor)).mean() for tensor in model.tensors.values()] == [0, 1, 2, 3, 4, 5]


def test_a_split_model_in_a_read_only_folder(shards):
    for path in (*shards, shards[0].parent):
        path.chmod(0o555)
    assert_whole(str(shards[0]), shards)


def test_a_first_shard_without_tensors(tmp_path):
    shards = write_gguf(tmp_path / "m.gguf", tensors=6, per_shard=3, small_first_shard=True)
    assert_whole(shards[0], shards)


def test_shards_that_are_links_to_nameless_blobs(shards, tmp_path):
    for index, shard in enumerate(shards):
        shard.rename(tmp_path / f"blob{index}")
        shard.symlink_to(f"../blob{index}")
    assert_whole(shards[0], shards)


@pytest.mark.parametrize("count", [0, 1])
def test_a_merged_file_is_not_split(tmp_path, count):
    paths = write_gguf(tmp_path / "m.gguf", tensors=6, prepare=lambda writer: writer.add_uint16("split.count", count))
    assert_whole(paths[0], paths)


def test_a_missing_shard(shards):
    shards[2].unlink()
    with pytest.raises(ModelError, match=r"00003-of-00003.gguf is missing; put all 3 shards"):
        open_model(shards[0])


def test_a_cut_shard(shards):
    os.truncate(shards[1], shards[1].stat().st_size - 40)
    with pytest.raises(ModelError, match=r"00002-of-00003.gguf is cut short"):
        open_model(shards[0])


def test_a_later_shard_points_to_the_first(shards):
    with pytest.raises(ModelError, match=r"not the first; name très gros-00001-of-00003.gguf"):
        open_model(shards[1])


@pytest.mark.parametrize("index", [0, 1])
def test_shards_out_of_order(shards, index):
    one, other = shards[index].read_bytes(), shards[2].read_bytes()
    shards[index].write_bytes(other)
    shards[2].write_bytes(one)
    with pytest.raises(ModelError, match=rf"0000{index + 1}-of-00003.gguf really is shard 3.*out of order"):
        open_model(shards[0])


def test_a_renamed_shard(shards):
    with pytest.raises(ModelError, match="is shard 1 of 3, but its name does not say so"):
        open_model(shards[0].rename(shards[0].with_name("model.gguf")))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_shards_joined_with_cat(tmp_path, small_first_shard):
    shards = write_gguf(tmp_path / "m.gguf", tensors=6, per_shard=2, small_first_shard=small_first_shard)
    (tmp_path / "joined.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    with pytest.raises(ModelError, match="joined together, as by cat"):
        open_model(tmp_path / "joined.gguf")


@pytest.mark.parametrize(("tensors", "per_shard"), [(5, 2), (6, 1), (6, 0)])
def test_a_shard_of_another_model(shards, tmp_path, tensors, per_shard):
    write_gguf(tmp_path / "other.gguf", tensors=tensors, per_shard=per_shard)[-1].replace(shards[2])
    with pytest.raises(ModelError, match=r"00003-of-00003.gguf belongs to another model"):
        open_model(shards[0])


def test_a_shard_of_a_model_split_at_other_places(tmp_path):
    ours = write_gguf(tmp_path / "ours.gguf", tensors=6, per_shard=4)
    theirs = write_gguf(tmp_path / "theirs.gguf", tensors=6, per_shard=3)
    ours_second = ours[1].read_bytes()
    ours[1].write_bytes(theirs[1].read_bytes())
    theirs[1].write_bytes(ours_second)
    with pytest.raises(ModelError, match="repeats the tensor 't3'"):
        open_model(ours[0])
    with pytest.raises(ModelError, match="hold 5 tensors instead of 6"):
        open_model(theirs[0])
