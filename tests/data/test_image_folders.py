import itertools
import re
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sweeps
from labsweep.data_modules import image_folders
from labsweep.models import tasks
from sweeps import InputError
from sweeps.classification.images import read_image
from sweeps.classification.predict import list_images, predict_images
from sweeps.protocol import shared_data
from sweeps.storage.format_v1 import use_format


def write_image(path, color=(200, 30, 30), size=(20, 16)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).save(path)


def write_classes(root, classes, count=5):
    for number, name in enumerate(classes):
        for index in range(count):
            write_image(Path(root, name, f"{index}.png"), (60 * number, index, 7 * len(Path(root).name)))


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("gray.png", Image.new("L", (9, 30), 100), (100, 100, 100)),
        ("palette.gif", Image.new("RGB", (9, 9), (255, 0, 0)).quantize(), (255, 0, 0)),
        ("deep.png", Image.fromarray(np.full((9, 9), 32896, np.uint16)), (128, 128, 128)),
        ("deep.tiff", Image.fromarray(np.full((9, 9), 32896, np.uint16)), (128, 128, 128)),
        ("float.tiff", Image.fromarray(np.full((9, 9), 0.5, np.float32)), (128, 128, 128)),
        ("clear.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)), (255, 255, 255)),
        ("print.JPG", Image.new("CMYK", (300, 200), (0, 255, 255, 0)), (255, 0, 0)),
        ("bits.bmp", Image.new("1", (9, 9), 1), (255, 255, 255)),
    ],
)
def test_each_image_mode_decodes_to_its_color(name, image, expected):
    image.save(name)
    np.testing.assert_allclose(read_image(name, (3, 8, 8)), np.broadcast_to(expected, (8, 8, 3)), atol=2)


def test_exif_rotation_is_applied():
    upright = Image.fromarray(np.repeat(np.uint8([[255], [0]]), 16, axis=0).repeat(32, axis=1))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).save("sideways.jpg", exif=exif)
    np.testing.assert_allclose(read_image("sideways.jpg", (1, 32, 32))[..., 0], upright, atol=8)


def test_directory_with_irregular_names_and_non_image_files(tmp_path, capsys):
    root = tmp_path / "photos [2024]"
    write_classes(root / "Train", ["café", "cat", "猫"])
    write_classes(root / "VAL", ["猫"], 2)
    write_classes(root / "test", [unicodedata.normalize("NFD", "café"), "Cat"], 2)
    write_image(root / "Train/cat/nested/BIG.JPEG", (60, 0, 0), (640, 480))
    for name in ("Train/.ipynb_checkpoints/a.png", "__MACOSX/Train/cat/a.png", "Train/cat/.hidden.png"):
        write_image(root / name)
    for name in ("Train/cat/Thumbs.db", "Train/cat/._0.png", "README.txt", "Train/cat/broken.jpg"):
        (root / name).write_text("junk")
    (root / "Train/cat/loop").symlink_to(root / "Train/cat")

    for _ in range(2):  # the second iteration reads the cache
        data = image_folders.load(root)
        assert (data.info.classes, data.info.shape) == (["café", "cat", "猫"], (3, 16, 16))
        assert [np.bincount(s.labels, minlength=3).tolist() for s in (data.train, data.val, data.test)] == [
            [5, 6, 5], [0, 0, 2], [2, 2, 0],
        ]  # fmt: skip
        np.testing.assert_allclose(data.train.read_inputs()[:, 0, 0, 0], 60 * data.train.labels, atol=2)
        warnings = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
        assert len(warnings) == 1 and "broken.jpg" in warnings[0]


def test_decoding_is_cached_until_a_file_changes(tmp_path, capsys):
    write_classes("root", ["bus", "train"])  # a class may be called "train"

    def is_decoded(**options):
        assert image_folders.load(tmp_path / "root", **options).info.classes == ["bus", "train"]
        return "Decoding" in capsys.readouterr().err

    assert [is_decoded(), is_decoded(), is_decoded(image_size=8)] == [True, False, True]
    write_image("root/bus/0.png", (1, 2, 3))
    assert is_decoded()


def test_decoded_images_are_shared_with_workers_without_copying(tmp_path):
    write_classes("root", ["a", "b"], 20)
    data = image_folders.load(Path(shutil.make_archive("packed", "zip", ".", "root")).absolute(), 64)
    data = tasks.images.get_trial_data(data)
    packed = shared_data.pack_data(data, tmp_path / "data")
    assert (tmp_path / "data").stat().st_size < data.train.store.nbytes / 50
    unpacked = shared_data.unpack_data(packed, {name: name for name in packed.files})
    assert isinstance(unpacked.train.store, np.memmap)
    np.testing.assert_array_equal(unpacked.train.read_inputs(), data.train.read_inputs())


def test_error_for_a_directory_without_classes_describes_the_layout(tmp_path):
    write_image("flat/1.png")
    with pytest.raises(InputError, match="its own directory"):
        image_folders.load(tmp_path / "flat")


def test_fixed_camera_frames_give_every_split_every_class():
    rng = np.random.default_rng(0)
    for name in ("door", "yard"):
        Path("set", name).mkdir(parents=True)
        scene = np.kron(rng.integers(20, 230, (8, 8)), np.ones((4, 4)))
        for number in range(10):
            Image.fromarray(np.uint8(scene + rng.normal(0, 2, scene.shape))).save(f"set/{name}/{number}.png")
    data = image_folders.load(Path("set").absolute())
    assert [np.bincount(split.labels).tolist() for split in (data.val, data.test)] == [[2, 2], [2, 2]]
    assert "fixed camera" in data.notes[0]


def write_stripes(root, dtype, offset=0, suffix="tif"):
    rng = np.random.default_rng(0)
    for name, number in itertools.product(("rows", "columns"), range(30)):
        bars = np.tile((np.arange(16) + rng.integers(4)) % 4 < 2, (16, 1))
        counts = offset + 20 + 80 * (bars.T if name == "rows" else bars) + rng.integers(0, 20, (16, 16))
        Path(root, name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(counts.astype(dtype)).save(f"{root}/{name}/{number}.{suffix}")
    return Path(root).absolute()


@pytest.mark.parametrize(("dtype", "offset"), [(np.uint16, 0), (np.uint16, 30_000), (np.int32, -70), (np.float32, 0)])
def test_high_bit_depth_images_are_scaled_by_the_training_range(dtype, offset):
    write_stripes("set/train", dtype, offset)
    Path("set/test/rows").mkdir(parents=True)
    Image.fromarray(np.full((16, 16), 60_000, dtype)).save("set/test/rows/bright.tif")
    data = image_folders.load(Path("set").absolute())
    assert data.pixel_range == [offset + 20, offset + 119] and len(data.train.drop_duplicates()) == len(data.train)
    train_pixels, test_pixels = data.train.read_inputs(), data.test.read_inputs()
    assert (train_pixels.min(), train_pixels.max(), test_pixels.min()) == (0, 255, 255)


def test_format_v1_does_not_rescale_or_deduplicate(monkeypatch):
    root = write_stripes("set", np.uint16, offset=257)
    load_format_v1 = image_folders.load(root).load_format_v1
    monkeypatch.setenv("LABSWEEP_CACHE", "cache")
    with use_format(1):
        data = image_folders.load(root)
    for each in (data, load_format_v1()):
        assert (each.pixel_range, each.load_format_v1, each.train.groups, each.notes) == (None, None, None, [])
        assert (each.train.read_inputs() == 1).all() and each.test.rows.tolist() == data.test.rows.tolist()
    assert [path.name for path in Path("cache").iterdir()] == ["decoded"]


def test_hot_pixel_does_not_set_the_range():
    for path in write_stripes("set", np.uint16).glob("*/*"):
        (image := Image.open(path).copy()).putpixel((3, 3), 65535)
        image.save(path)
    assert np.ptp(np.quantile(image_folders.load(Path("set").absolute()).train.read_inputs(), [0.1, 0.9])) > 50


@pytest.mark.parametrize("mark", [np.ones((3, 3)), np.ones((2, 2)), np.ones((1, 5)), np.eye(4)], ids=str)
def test_small_bright_features_are_not_clipped(mark):
    rng = np.random.default_rng(0)
    for level, number in itertools.product((10_000, 30_000), range(10)):
        counts = rng.integers(100, 120, (64, 64))
        counts[number : number + len(mark), 9 : 9 + mark.shape[1]][mark > 0] = level
        Path("set", str(level)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(counts.astype(np.uint16)).save(f"set/{level}/{number}.png")
    data = image_folders.load(Path("set").absolute())
    assert data.pixel_range == [100, 30_000]
    assert data.train.read_inputs().max(axis=(1, 2, 3)).tolist() == [[84, 255][label] for label in data.train.labels]


def test_saturated_frame_and_non_finite_values_do_not_set_the_range():
    root = write_stripes("set", np.float32)
    Image.fromarray(np.full((16, 16), 65535, np.float32)).save(root / "rows/flash.tif")
    Image.fromarray(np.float32([[np.nan, np.inf, 50]])).save(root / "rows/gaps.tif")
    low, high = image_folders.load(root).pixel_range
    assert low == 20 and 119 <= high < 500


def encode_16_bit_png(color_type, *values):
    def encode_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = (b"\0" + np.array(values, ">u2").tobytes() * 2) * 2
    header = struct.pack(">2I5B", 2, 2, 16, color_type, 0, 0, 0)
    chunks = [encode_chunk(b"IHDR", header), encode_chunk(b"IDAT", zlib.compress(rows)), encode_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


HIGH_BIT_DEPTH_FILES = {
    "color.png": (encode_16_bit_png(2, 0, 100, 300), [0, 85, 255]),
    "color-alpha.png": (encode_16_bit_png(6, 0, 100, 300, 65535), [0, 85, 255]),
    "gray-alpha.png": (encode_16_bit_png(4, 100, 65535), [85, 85, 85]),
    "half-clear.png": (encode_16_bit_png(4, 100, 32768), [170, 170, 170]),
    "binary.ppm": (b"P6\n# a comment\n2 2\n65535\n" + struct.pack(">3H", 0, 100, 300) * 4, [0, 85, 255]),
    "text.ppm": (b"P3 2 2 65535\n" + b"0 100 300\n" * 4, [0, 85, 255]),
    "twelve-bits.ppm": (b"P6 2 2 4095\n" + struct.pack(">3H", 0, 5, 15) * 4, [0, 68, 204]),
    "gray.pgm": (b"P5 2 2 65535\n" + struct.pack(">H", 100) * 4, [85, 85, 85]),
    "eight-bits.ppm": (b"P3 2 2 255\n" + b"0 100 200\n" * 4, [0, 100, 200]),
}


@pytest.mark.parametrize("name", HIGH_BIT_DEPTH_FILES)
def test_each_high_bit_depth_format_keeps_its_low_bytes(name):
    content, expected = HIGH_BIT_DEPTH_FILES[name]
    Path(name).write_bytes(content)
    assert read_image(name, (3, 2, 2), [0, 300]).reshape(4, 3).tolist() == [expected] * 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "gif", "tif", "webp", "jp2", "ppm", "tga"])
def test_pixel_range_does_not_affect_8_bit_files(suffix):
    write_image(name := f"plain.{suffix}")
    np.testing.assert_array_equal(read_image(name, (3, 8, 8), [0, 9]), read_image(name, (3, 8, 8)))


def test_training_and_prediction_use_the_same_pixel_range():
    summary = sweeps.debug("images", data=write_stripes("set", np.uint16, suffix="png"), epochs=8, out="out")
    assert summary.best.test["accuracy"] == 1 and sweeps.load("out").card["input"]["pixel_range"] == [20, 119]
    rows = predict_images(sweeps.load("out"), list_images(["set"]))
    assert [row["class"] for row in rows] == ["columns"] * 30 + ["rows"] * 30


@pytest.mark.parametrize("unlabeled_count", [0, 2])
def test_only_images_outside_class_directories_count_as_unlabeled(capsys, unlabeled_count):
    write_classes("images", ["cat", "dog"])
    Path("images/kitten").symlink_to("cat")
    for index in range(unlabeled_count):
        write_image(f"images/{index}.png")
    image_folders._list_images(Path("images"))
    assert re.findall(r"(\S+) images in", capsys.readouterr().err) == (["2"] if unlabeled_count else [])
