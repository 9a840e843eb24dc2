import shutil
from pathlib import Path

import pytest
from PIL import Image

from helpers import write_image
from mmfruit.explain import figure

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "format-1"
IMAGE_PATH = STORED_DIRECTORY / "scene.jpg"
FRUITNET = STORED_DIRECTORY / "fruitnet.pth"
YOLO = STORED_DIRECTORY / "yolov5s-bqc.pth"


def test_explain_writes_figure_per_image_and_skips_earlier_ones(run_cli):
    write_image(Path("images/a/1.jpg"), orientation=6)
    Path("images/b").mkdir()
    Path("images/b/1.jpg").write_text("truncated")
    write_image(Path("images/a/0.jpg.features.png"))
    status, stdout, stderr = run_cli("explain", "strawberry", "--out", "maps", "images", "--class", "ripe")
    assert (status, stdout.split()) == (1, [str(Path("maps/a/1.jpg.grad-cam.png"))])
    assert stderr == [f"mmfruit: {Path('images/b/1.jpg')}: not an image, or corrupt"]
    output_names = sorted(path.name for path in Path("maps").rglob("*.*"))
    assert output_names == [f"1.jpg.grad-cam.{suffix}" for suffix in ("pdf", "png", "svg")]
    with Image.open(stdout.strip()) as image:
        assert image.convert("L").getextrema() == (0, 255)


def test_explain_gives_each_checkpoint_one_column(run_cli, monkeypatch):
    drawn_panels = []
    monkeypatch.setattr(figure, "_draw_panel", lambda _, bounds, panel, *__: drawn_panels.append((bounds, panel.name)))
    status, *_ = run_cli("explain", FRUITNET, IMAGE_PATH, "--compare", YOLO, "--class", "ripe", "--out", "maps")
    assert status == 0
    # From left to right, and from top to bottom.
    drawn_panels.sort(key=lambda item: (-item[0][1], item[0][0]))
    assert [name for _, name in drawn_panels] == ["fruitnet", "yolov5s-bqc", "ripe", "ripe"]


def test_explain_lists_layers_that_it_accepts(run_cli):
    status, stdout, _ = run_cli("explain", FRUITNET, "--list-layers")
    assert status == 0
    assert "neck  16x16x16, 16x8x8, 16x4x4" in stdout.splitlines()
    assert "neck.laterals" not in stdout.split()


@pytest.mark.parametrize(
    ("weights", "argv", "expected_message"),
    [
        (STORED_DIRECTORY / "fruitnet.onnx", [], "fruitnet.onnx: is an ONNX export"),
        (FRUITNET, ["--compare", "other.ONNX"], "other.ONNX: is an ONNX export"),
        (FRUITNET, ["--layer", "nek"], "fruitnet.pth: has no layer 'nek'; try neck"),
        (FRUITNET, ["--layer", "neck.laterals"], "'neck.laterals' outputs no feature map of the image; try neck.lat"),
        (FRUITNET, ["--class", "Ripe"], "has no class 'Ripe', only "),
        (FRUITNET, ["--channel", "0"], "--channel: expected --method features, got grad-cam"),
        (FRUITNET, ["--method", "features", "--class", "ripe"], "--class: expected --method grad-cam or layer-cam"),
        (FRUITNET, ["--method", "features", "--channel", "16"], "neck, level 0 has channels 0 to 15, got 16"),
        (YOLO, ["--method", "attention"], "yolov5s-bqc.pth: has no spatial attention (SAM or CBAM)"),
    ],
)
def test_explain_rejects_bad_argument(run_cli, weights, argv, expected_message):
    status, stdout, stderr = run_cli("explain", weights, IMAGE_PATH, "--out", "maps", *argv)
    assert (status, stdout, len(stderr)) == (2, "", 1)
    assert expected_message in stderr[0]
    assert not Path("maps").exists()


def test_explain_keeps_file_that_it_did_not_write(run_cli):
    user_path = Path(shutil.copy(IMAGE_PATH, "scene.jpg.grad-cam.pdf"))
    status, _, stderr = run_cli("explain", FRUITNET, IMAGE_PATH, "--out", ".")
    assert status == 2
    assert "--overwrite" in stderr[0]
    assert user_path.read_bytes() == IMAGE_PATH.read_bytes()
