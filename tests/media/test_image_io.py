import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from helpers import truncate_file, write_image
from mmfruit.errors import InputError
from mmfruit.media.image_io import read_header, read_image, read_thumbnail, to_decoded_image
from mmfruit.media.pixel_formats import decode_wide_samples
from mmfruit.media.resize import get_input_shape, resize_image
from mmfruit.utils.file_listing import list_files

JPEG_FLAWS = {
    "no end marker": lambda jpeg: jpeg[:-2],
    "bytes after the end": lambda jpeg: jpeg + b"trailer" * 9,
    "bytes before a marker": lambda jpeg: jpeg.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "invalid EXIF": lambda jpeg: jpeg[:2] + b"\xff\xe1\0\x10Exif\0\0nonsense" + jpeg[2:],
}


def make_gradient(channel_count=3):
    """Return a (64, 96, channel_count) uint8 image that differs from each of its rotations and reflections."""
    rows, columns = np.mgrid[:64, :96]
    channels = [columns * 255 // 95, rows * 4, np.full_like(rows, 40)]
    return np.dstack(channels[:channel_count]).astype(np.uint8)


def make_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "mode", "color", "expected_bgr"),
    [
        ("a.png", "RGB", (200, 20, 10), [10, 20, 200]),
        ("a.png", "L", 90, [90] * 3),
        ("a.png", "I;16", 90 * 257, [90] * 3),
        ("a.png", "I;16", 30 * 257, [30] * 3),
        ("a.tif", "I;16B", 200 * 16, [200] * 3),
        ("a.tif", "I", 200 * 16, [200] * 3),
        ("a.tif", "F", 0.5, [128] * 3),
        ("a.tif", "F", 200.0, [200] * 3),
        ("a.tif", "F", 3200.0, [200] * 3),
        ("a.tif", "F", float("nan"), [0] * 3),
        ("a.png", "RGBA", (200, 20, 10, 0), [255] * 3),
        ("a.jpg", "CMYK", (0, 255, 255, 0), [0, 0, 255]),
        ("a.tif", "CMYK", (0, 255, 255, 0), [0, 0, 255]),
    ],
)
def test_read_image_converts_mode_to_bgr(name, mode, color, expected_bgr):
    Image.new(mode, (8, 8), color).save(name)
    assert read_image(Path(name)).image[0, 0].tolist() == pytest.approx(expected_bgr, abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_read_image_scales_16_bit_file_by_sensor_depth(name, channel_count, bit_depth):
    expected = make_gradient(channel_count)
    cv2.imwrite(name, expected.astype(np.uint16) << (bit_depth - 8))
    assert (read_image(Path(name)).image == expected).all()
    assert read_thumbnail(Path(name), 32).max() > 240


def test_read_image_scales_12_bit_alpha():
    opaque = np.full((64, 96, 1), 255, np.uint8)
    cv2.imwrite("a.png", np.dstack([make_gradient(), opaque]).astype(np.uint16) << 4)
    assert np.array_equal(read_image(Path("a.png")).image, make_gradient())


def test_read_image_keeps_orientation_of_12_bit_color_image():
    exif = np.frombuffer(make_exif(6).tobytes().removeprefix(b"Exif\0\0"), np.uint8)
    cv2.imwriteWithMetadata("a.png", make_gradient().astype(np.uint16) << 4, [cv2.IMAGE_METADATA_EXIF], [exif])
    assert np.array_equal(read_image(Path("a.png")).image, np.rot90(make_gradient(), -1))


def write_12_bit_tiff(tag, value):
    """OpenCV cannot write `tag`, so it replaces the entry of the default planar configuration, tag 284."""
    _, encoded = cv2.imencode(".tif", make_gradient().astype(np.uint16) << 4, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    default_entry = struct.pack("<HHIH", 284, 3, 1, 1)
    Path("a.tif").write_bytes(encoded.tobytes().replace(default_entry, struct.pack("<HHIH", tag, 3, 1, value)))
    return Path("a.tif")


def test_decode_wide_samples_rejects_planar_tiff():
    with pytest.raises(ValueError, match="separate planes"):
        decode_wide_samples(write_12_bit_tiff(284, 2))


@pytest.mark.parametrize("orientation", [3, 6])
def test_read_image_keeps_orientation_of_12_bit_color_tiff(orientation):
    expected = np.rot90(make_gradient(), {3: 2, 6: -1}[orientation])
    assert np.array_equal(read_image(write_12_bit_tiff(274, orientation)).image, expected)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_read_image_rejects_truncated_tiff_silently(capfd):
    cv2.imwrite("a.tif", make_gradient())
    truncate_file(Path("a.tif"))
    with pytest.raises(InputError, match=r"a\.tif"):
        read_image(Path("a.tif"))
    assert not capfd.readouterr().err


def test_read_image_decodes_float_color_tiff():
    cv2.imwrite("a.tif", make_gradient().astype(np.float32) / 255, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert read_header(Path("a.tif")) == (96, 64, 1)
    assert np.array_equal(read_image(Path("a.tif")).image, make_gradient())


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_read_image_applies_exif_orientation(tmp_path, name):
    path = write_image(tmp_path / name, (64, 96), orientation=6)
    image, *size = read_image(path)
    assert (image.shape, size, read_header(path)[:2]) == ((64, 96, 3), [96, 64], (96, 64))


@pytest.mark.parametrize(("name", "orientation"), [("a.heic", 1), ("a.HEIC", 6), ("a.heif", 3), ("renamed.jpg", 5)])
def test_read_image_applies_heic_orientation_once(name, orientation):
    original = Image.fromarray(make_gradient())
    original.info["exif"] = make_exif(orientation).tobytes()
    pillow_heif.from_bytes("RGB", original.size, original.tobytes()).save(name, quality=90, exif=original.info["exif"])
    expected = np.asarray(ImageOps.exif_transpose(original))[..., ::-1]
    assert read_header(Path(name))[:2] == expected.shape[1::-1]
    assert np.abs(read_image(Path(name), min_size=16).image.astype(int) - expected).mean() < 3


def test_read_image_rejects_truncated_heic():
    pillow_heif.from_pillow(Image.open(write_image(Path("a.png")))).save("a.heic")
    truncate_file(Path("a.heic"))
    with pytest.raises(InputError, match=r"a\.heic: cannot be decoded"):
        read_image(Path("a.heic"))


def test_read_image_decodes_large_jpeg_at_reduced_size(tmp_path):
    image, *size = read_image(write_image(tmp_path / "a.jpg", (800, 600)), min_size=100)
    assert (image.shape, size) == ((150, 200, 3), [800, 600])


@pytest.mark.parametrize("size", [(20_000, 50), (50, 20_000), (20_000, 1)])
@pytest.mark.parametrize("keep_ratio", [False, True])
def test_resize_image_accepts_extreme_aspect_ratio(size, keep_ratio):
    Image.new("RGB", size, "white").save("a.jpg")
    image, width, height = read_image(Path("a.jpg"), 128, keep_ratio)
    input_shape = get_input_shape(width, height, 128, keep_ratio)
    assert resize_image(image, *input_shape).shape[1::-1] == input_shape
    scaled_size = [round(length * 128 / 20_000) for length in size]
    assert resize_image(image, *scaled_size).size == 128 * 3


@pytest.mark.parametrize("kept_fraction", [0.3, 0.5, 0.7, 0.9])
@pytest.mark.parametrize("read", [read_image, partial(read_thumbnail, size=8)])
def test_read_image_rejects_truncated_jpeg(tmp_path, kept_fraction, read):
    jpeg = write_image(tmp_path / "a.jpg").read_bytes()
    (tmp_path / "a.jpg").write_bytes(jpeg[: int(kept_fraction * len(jpeg))])
    with pytest.raises(InputError, match=r"a\.jpg: cannot be decoded"):
        read(tmp_path / "a.jpg")


@pytest.mark.parametrize("add_flaw", JPEG_FLAWS.values(), ids=JPEG_FLAWS)
@pytest.mark.parametrize("progressive", [False, True])
def test_read_image_ignores_harmless_jpeg_flaw(tmp_path, add_flaw, progressive):
    Image.open(write_image(tmp_path / "a.png")).save(tmp_path / "clean.jpg", progressive=progressive)
    (tmp_path / "flawed.jpg").write_bytes(add_flaw((tmp_path / "clean.jpg").read_bytes()))
    assert np.array_equal(read_image(tmp_path / "flawed.jpg").image, read_image(tmp_path / "clean.jpg").image)


@pytest.mark.parametrize("array", [np.zeros((4, 4, 3)), np.zeros((3, 9, 9), np.uint8), np.zeros((0, 4, 3), np.uint8)])
def test_to_decoded_image_rejects_invalid_array(array):
    with pytest.raises(InputError, match="expected uint8"):
        to_decoded_image(array)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_to_decoded_image_applies_orientation_despite_invalid_tag(orientation):
    # The second tag is XResolution, as text in place of a rational.
    tags = struct.pack("<HHIHxx", 274, 3, 1, orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    original = Image.fromarray(make_gradient())
    original.save("invalid.png", exif=exif)
    original.save("valid.png", exif=make_exif(orientation))
    with Image.open("valid.png") as valid_image, Image.open("invalid.png") as invalid_image:
        expected = np.asarray(ImageOps.exif_transpose(valid_image))[..., ::-1]
        assert np.array_equal(to_decoded_image(invalid_image).image, expected)
    assert np.array_equal(to_decoded_image("invalid.png").image, expected)


def write_heic(path):
    pillow_heif.from_pillow(Image.fromarray(make_gradient())).save(path)


def write_jpeg_without_end_marker(path):
    path.write_bytes(write_image(path).read_bytes()[:-2])


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("rotated.jpg", partial(write_image, size=(800, 600), orientation=6)),
        ("rotated.tif", partial(write_image, orientation=8)),
        ("rotated.webp", partial(write_image, orientation=3)),
        ("unterminated.jpg", write_jpeg_without_end_marker),
        ("12-bit.png", lambda path: cv2.imwrite(path, make_gradient().astype(np.uint16) << 4)),
        ("float.tif", lambda path: cv2.imwrite(path, make_gradient().astype(np.float32) / 255)),
        ("a.heic", write_heic),
    ],
)
def test_to_decoded_image_decodes_bytes_as_their_file(name, write_file):
    write_file(Path(name))
    expected_image, *expected_size = read_image(Path(name), min_size=100)
    for buffer_type in (bytes, bytearray, memoryview):
        image, *size = to_decoded_image(buffer_type(Path(name).read_bytes()), min_size=100)
        assert size == expected_size
        assert np.array_equal(image, expected_image)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("edit_jpeg", "cause"),
    [
        (lambda jpeg: b"", "not an image"),
        (lambda jpeg: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\nshowpage\n", "not an image"),
        (lambda jpeg: jpeg[: len(jpeg) // 2], "cannot be decoded"),
        (lambda jpeg: jpeg.replace(b"\0\x41\0\x61", (18_000).to_bytes(2) * 2, 1), "has more than 300 megapixels"),
    ],
    ids=["empty", "PostScript", "truncated", "too large"],
)
def test_to_decoded_image_rejects_invalid_bytes(edit_jpeg, cause):
    with pytest.raises(InputError, match=f"image bytes: {cause}"):
        to_decoded_image(edit_jpeg(write_image(Path("a.jpg"), (97, 65)).read_bytes()))


def test_list_files_follows_links_but_not_cycles(tmp_path):
    write_image(tmp_path / "elsewhere/a.jpg")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/images").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/again").symlink_to(tmp_path / "data")
    assert list_files(tmp_path / "data") == [tmp_path / "data/images/a.jpg"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("size", "is_allowed"), [(15_000, True), (18_000, False), (60_000, False)])
def test_read_header_enforces_own_pixel_limit_and_restores_pillows(tmp_path, size, is_allowed):
    pillow_limit = Image.MAX_IMAGE_PIXELS
    jpeg = write_image(tmp_path / "a.jpg", (97, 65)).read_bytes()
    (tmp_path / "a.jpg").write_bytes(jpeg.replace(b"\0\x41\0\x61", size.to_bytes(2) * 2, 1))
    if is_allowed:
        assert read_header(tmp_path / "a.jpg")[:2] == (size, size)
    else:
        with pytest.raises(InputError, match="more than 300 megapixels"):
            read_header(tmp_path / "a.jpg")
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_import_keeps_pillows_pixel_limit_and_loads_no_codec_library():
    code = (
        "import sys; from PIL import Image; limit = Image.MAX_IMAGE_PIXELS;"
        "import mmfruit.media.image_io, mmfruit.media.video_io;"
        "print(limit == Image.MAX_IMAGE_PIXELS, sorted({'av', 'pillow_heif'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True []"


def test_list_files_sorts_current_directory_like_any_other(tmp_path, monkeypatch):
    expected_paths = [Path("a/1.jpg"), Path("b.jpg"), Path("c/1.jpg")]
    for path in expected_paths:
        write_image(tmp_path / "data" / path)
    monkeypatch.chdir(tmp_path / "data")
    assert list_files(Path()) == expected_paths
