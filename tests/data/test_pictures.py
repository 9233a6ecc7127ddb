import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps
from support import deepfool, picture, rows, write_pictures

from deepfool_cli.data.decode import file_bytes, read
from deepfool_cli.data.find import Finder
from deepfool_cli.errors import ImageError

pytestmark = pytest.mark.quick


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(picture(0), kind, exif=exif)
    assert np.array_equal(read(data, 3).pixels, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_transparency_lies_on_white():
    rgba = Image.fromarray(np.array([[[200, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8))
    assert read(encoded(rgba), 3).pixels[0].tolist() == [[255] * 3, [127] * 3, [9] * 3]
    assert read(encoded(Image.new("P", (1, 1), 0), transparency=0), 3).pixels.tolist() == [[[255] * 3]]


def test_sixteen_bits_are_scaled():
    grey = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert read(encoded(grey), 1).pixels.flatten().tolist() == [0, 100, 255]


def header_only(width, height):
    return png_of([b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"])


def png_of(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "fault"),
    [((11_000, 11_000), "120 megapixels"), ((90_000, 90_000), "120 megapixels"), ((10, 1001), "100:1")],
)
def test_a_picture_past_the_limits_is_refused_from_its_header(size, fault):
    with pytest.raises(ImageError, match=fault):
        read(header_only(*size), 3)


def test_a_folder_gives_its_images_by_content_or_extension_and_links_end(tmp_path):
    images = ["UPPER.JPG", "a/no_extension", "a/wrong.txt", "é/猫.png"]
    write_pictures(tmp_path / "in", [*images, ".hidden.png", ".cache/x.png", "__MACOSX/x.png"])
    write_pictures(tmp_path / "elsewhere", ["linked.png"])
    (tmp_path / "in/notes.txt").write_text("BMW notes, not a bitmap")
    os.mkfifo(tmp_path / "in/pipe")
    for link, target in (("link", "../elsewhere"), ("a/loop", ".."), ("itself", "itself")):
        (tmp_path / "in" / link).symlink_to(target)
    found = [item.name for item in Finder().named([str(tmp_path / "in")])]
    assert found == [*images[:3], "link/linked.png", images[3]]


@pytest.mark.parametrize("form", ["png", "jpeg"])
def test_only_the_colour_profile_reaches_the_output(form, attack, tmp_path, out):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[ExifTags.Base.Artist] = "private"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "private"}
    picture(0).save(tmp_path / "a.jpg", exif=exif, icc_profile=profile, comment="private", xmp=b"private")
    (row,) = attack(tmp_path / "a.jpg", format=form)
    assert b"private" not in (out / row["output"]).read_bytes()
    assert Image.open(out / row["output"]).info["icc_profile"] == profile


def test_a_huge_profile_does_not_make_a_png_that_pillow_refuses(attack, tmp_path, out):
    picture(0).save(tmp_path / "a.jpg", icc_profile=bytes(16) + b"RGB " + bytes(2_000_000))
    attack(tmp_path / "a.jpg")
    assert Image.open(out / "a.png").size == (40, 30)


def test_every_form_of_file_is_fooled_and_looks_like_its_source(data, out):
    deepfool("attack", data / "forms", "-o", out)
    found = {os.path.basename(row["input"]): row for row in rows(out)}
    assert {name: row["status"] for name, row in found.items()} == dict.fromkeys(os.listdir(data / "forms"), "fooled")

    def output(name):
        return np.asarray(Image.open(out / found[name]["output"]), float)

    for turned in (3, 6, 8):  # each is coded separately, with its own number in the middle
        assert np.abs(output(f"exif_orientation_{turned}.jpg") - output("exif_orientation_1.jpg")).mean() < 6
    assert (output("grey16.png") == 255).mean() < 0.1
    for name in found.keys() - {"grey16.png"}:
        source = ImageOps.exif_transpose(Image.open(data / "forms" / name)).convert("RGBA")
        shown = Image.new("RGB", source.size, "white")
        shown.paste(source, mask=source)
        assert np.abs(output(name) - np.asarray(shown)).mean() < 1, name


def test_rarer_forms_are_found_and_read_as_a_viewer_shows_them(data):
    paths = [item.path for item in Finder().named([str(data / "more_forms")])]
    assert len(paths) == len(os.listdir(data / "more_forms"))
    for path in paths:
        kind = "rgb" if "rgb" in os.path.basename(path) else "grey"
        expected = np.asarray(Image.open(data / f"more_forms/expected_{kind}.png").convert("RGB"), int)
        assert np.abs(read(file_bytes(path), 3, 4095 if "12_in_16" in path else None).pixels - expected).max() <= 1, (
            path
        )


def png_of_16_bit_colour(values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    return png_of([header, b"IDAT" + zlib.compress(rows), b"IEND"])


@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_in_sixteen_need_a_white_level(channels):
    levels = np.random.default_rng(0).integers(0, 256, (4, 5, channels))
    values = np.rint(levels * 4095 / 255).astype(np.uint16)
    data = png_of_16_bit_colour(values) if channels == 3 else encoded(Image.fromarray(values[..., 0]))
    with pytest.raises(ImageError, match="--white-level"):
        read(data, channels)
    assert np.array_equal(read(data, channels, 4095).pixels, levels)


def test_raw_files_are_passed_over_and_counted(inputs, card, out):
    picture(0).save(inputs / "photo.DNG", "TIFF")
    (inputs / "notes.txt").touch()
    said = deepfool("attack", inputs, "-o", out, "-m", card).stderr
    assert len(rows(out)) == 4 and "1 .dng" in said and "1 .txt" in said
    quiet = deepfool("attack", inputs, "-o", out, "-m", card, "-q").stderr
    assert "photo.DNG" in quiet and "notes.txt" not in quiet
    with pytest.raises(ImageError, match="RAW"):
        file_bytes(str(inputs / "photo.DNG"))
