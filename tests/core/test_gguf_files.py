import gguf
import numpy as np
import pytest

from ggufsmith import InputError
from ggufsmith.core.model import Model, Tensor, Type
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import Writer, file_size, write_gguf
from ggufsmith.pipeline.output import Output

WEIGHTS = np.arange(2 * 3 * 5, dtype=np.float32).reshape(2, 3, 5)
MODEL = Model(
    {
        "general.architecture": "test",
        "count": 7,
        "real": 0.5,
        "flag": True,
        "wide": np.uint64(1 << 40),
        "words": ["a", "", "é"],
        "numbers": np.array([-1, 2], np.int32),
    },
    {"stack": Tensor.from_floats(WEIGHTS), "vector": Tensor.from_floats(WEIGHTS[0, 0])},
)


@pytest.fixture
def path(tmp_path):
    write_gguf(MODEL, tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


def test_the_gguf_package_reads_what_we_write(path):
    reader = gguf.GGUFReader(path)
    types = {key: reader.fields[key].types[-1].name for key in ("count", "real", "flag", "wide", "numbers")}
    assert types == {"count": "UINT32", "real": "FLOAT32", "flag": "BOOL", "wide": "UINT64", "numbers": "INT32"}
    assert reader.fields["words"].contents() == ["a", "", "é"]
    assert np.array_equal(reader.tensors[0].data, WEIGHTS)
    assert path.stat().st_size == file_size(MODEL)


def test_a_file_of_the_gguf_package_is_rewritten_byte_for_byte(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "test")
    writer.add_custom_alignment(64)
    writer.add_int16("small", -3)
    writer.add_array("floats", [0.25, 1.5])
    writer.add_tensor("a", WEIGHTS)
    writer.add_tensor("b", WEIGHTS[0].astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    write_gguf(read_gguf(tmp_path / "theirs.gguf"), tmp_path / "ours.gguf")
    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


def test_every_truncation_is_refused_by_name(path):
    whole = path.read_bytes()
    for size in range(len(whole) - 12):  # the last 12 bytes are padding
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"model\.gguf"):
            read_gguf(path)


def test_a_damaged_header_is_read_or_refused(path):
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(500):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(0, 350, 2)] = rng.choice([0, 1, 9, 127, 255], 2)
        path.write_bytes(damaged.tobytes())
        try:
            assert all(tensor.read_all().size == tensor.nbytes for tensor in read_gguf(path).tensors.values())
        except InputError:
            refused += 1
    assert refused > 100


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(path):
    def fail(rows):
        raise InputError("no weights")

    before, broken = path.read_bytes(), Model({}, {"a": Tensor((2, 2), Type.F32, fail)})
    for target in (path, path.parent / "new" / "folder" / "model.gguf"):
        with pytest.raises(InputError, match="no weights"):
            Output.of(target).save(broken, [], "write")
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_a_file_larger_than_the_disk_is_refused_up_front(tmp_path):
    with pytest.raises(InputError, match="the disk has"):
        Output.of(tmp_path / "huge.gguf").save(Model({}, {"a": Tensor((1 << 30, 1 << 25), Type.F32, None)}), [], "")
    assert not list(tmp_path.iterdir())


def test_a_tensor_past_4_gib_and_2_to_the_31_elements(tmp_path):
    huge, marked = Tensor(((1 << 21) + 1, 1024), Type.F16, None), np.arange(2048).astype(np.uint8)[None]
    writer = Writer({tmp_path / "sparse.gguf": Model({}, {"huge": huge, "after": Tensor.from_floats(WEIGHTS)})})
    writer.create()
    writer.put("huge", huge.rows - 1, marked)
    writer.fill("write", skip={"huge"})
    ours, theirs = read_gguf(tmp_path / "sparse.gguf"), gguf.GGUFReader(tmp_path / "sparse.gguf")
    assert np.array_equal(ours.tensors["huge"].read(slice(huge.rows - 1, huge.rows)), marked)
    assert theirs.tensors[0].data[-1].tobytes() == marked.tobytes()
    assert np.array_equal(theirs.tensors[1].data, WEIGHTS)
