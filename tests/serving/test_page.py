"""The page in Chromium: with a mouse at desktop width, and with touch at tablet width."""

import shutil
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from served_model import BOX, MARKUP, TIMEOUT, encode_image, render_belt, run_server

DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "tablet": {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "is_mobile": True},
}
DROP_SCRIPT = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def pages():
    """A page for each device. The tests share them, since opening one costs more than a test."""
    if not (executable_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=1000 * TIMEOUT)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu"]) as browser,
    ):
        yield {device: browser.new_page(**options) for device, options in DEVICES.items()}


@contextmanager
def open_page(page, *argv):
    """Load the page of a server with `argv`. It may raise no error, and request no other origin."""
    errors = []
    urls = []
    page.on("pageerror", lambda error: errors.append(error))
    with run_server(*argv) as client:
        page.on("request", lambda request: urls.append(request.url))
        page.goto(client.url)
        try:
            yield client
        finally:
            page.goto("about:blank")
    assert errors == []
    assert [url for url in urls if not url.startswith((client.url, "data:"))] == []


def get_box(locator, frame_locator, image_width):
    """Return the element's x0, y0, x1, y1 in pixels of the image that `frame_locator` shows."""
    box = locator.bounding_box()
    frame_box = frame_locator.bounding_box()
    scale_factor = image_width / frame_box["width"]
    x0 = (box["x"] - frame_box["x"]) * scale_factor
    y0 = (box["y"] - frame_box["y"]) * scale_factor
    return [x0, y0, x0 + box["width"] * scale_factor, y0 + box["height"] * scale_factor]


def drag_on_video(page, device, start, end):
    """Drag from `start` to `end`, which are in pixels of the video."""
    page.locator("#live-frame").scroll_into_view_if_needed()
    frame_box = page.locator("#live-frame").bounding_box()
    scale_factor = frame_box["width"] / 320
    start, end = [
        {"x": frame_box["x"] + x * scale_factor, "y": frame_box["y"] + y * scale_factor} for x, y in (start, end)
    ]
    if device == "tablet":
        session = page.context.new_cdp_session(page)
        for event_type, points in [("touchStart", [start]), ("touchMove", [end]), ("touchEnd", [])]:
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    else:
        page.mouse.move(**start)
        page.mouse.down()
        page.mouse.move(**end)
        page.mouse.up()


def assert_no_overflow_or_markup(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    assert page.locator("img[src=x]").count() == 0


@pytest.mark.parametrize("device", DEVICES)
def test_dropped_image_shows_its_boxes(pages, device):
    page = pages[device]
    with open_page(page):
        expect(page.locator("#drop-hint")).to_be_visible()
        page.evaluate(DROP_SCRIPT, [f"{MARKUP}.png", list(encode_image())])
        box = page.locator("#image-frame .box")
        expect(box).to_have_text(f"{MARKUP} 0.90")
        assert get_box(box, page.locator("#image-frame"), 200) == pytest.approx(BOX, abs=0.5)
        expect(page.locator("#image-counts td")).to_have_text([MARKUP, "1", "未熟", "0"])
        assert_no_overflow_or_markup(page)

        page.locator("#score-input").fill("0.95")
        expect(page.locator("#image-total")).to_have_text("0")
        page.locator("#file-input").set_input_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"text"})
        expect(page.locator("#image-error")).to_have_text("a.jpg: not an image, or corrupt")


@pytest.mark.parametrize("device", DEVICES)
def test_live_view_shows_tracks_and_totals_and_saves_dragged_lines(pages, device, camera_images):
    page = pages[device]
    with open_page(page, "0", "--config", "line.toml"):
        expect(page.locator("#live-status")).to_have_text("Connecting")
        camera_images.put(render_belt(0))
        expect(page.locator("#live-frame")).to_be_visible()
        drag_on_video(page, device, (160, 120), (140, 120))
        drag_on_video(page, device, (140, 239), (150, 79))
        page.get_by_label("Line name").fill(MARKUP)
        page.get_by_role("button", name="Add line").click()
        page.get_by_role("button", name="Save to line.toml").click()
        expect(page.locator("#save-status")).to_have_text("Saved")
        expect(page.locator("#line-overlay text")).to_have_text([MARKUP, "2"])
        lines = tomllib.loads(Path("line.toml").read_text())["lines"]
        assert lines == {MARKUP: [140, 0, 150, 80], "2": [193, 0, 193, 240]}

        for frame_number in range(1, 36):
            camera_images.put(render_belt(frame_number))
        expect(page.locator("#live-caption")).to_have_text("Camera 0 · 320 × 240 · frame 35")
        expect(page.locator("#live-totals .sum td")).to_have_text(["Total", "1", "3"])
        tracks = page.locator("#live-frame .box.counted")
        expect(tracks).to_have_text([f"{track_id} {MARKUP}" for track_id in (1, 2, 3)])
        assert get_box(tracks.first, page.locator("#live-frame"), 320) == pytest.approx([280, 24, 312, 56], abs=0.5)
        assert_no_overflow_or_markup(page)

        page.get_by_label("x0").first.fill("150")
        page.get_by_label("x0").first.press("Enter")
        page.get_by_label("y1").first.fill("0")
        page.get_by_label("y1").first.press("Enter")
        expect(page.locator("#line-error")).to_contain_text("length 0")
        expect(page.get_by_label("y1").first).to_have_value("80")


def test_page_asks_for_token_and_downloads_lines_without_config(pages, camera_images):
    page = pages["desktop"]
    camera_images.put(render_belt(0))
    with open_page(page, "0", "--token", "secret") as client:
        page.get_by_label("Token").fill("wrong")
        page.get_by_role("button", name="Continue").click()
        expect(page.locator("#page-error")).to_contain_text("did not accept")
        page.goto(f"{client.url}/#token=secret")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download line.toml").click()
        assert tomllib.loads(download.value.path().read_text()) == {"lines": {"1": [160, 0, 160, 240]}}
        assert "secret" not in page.url
