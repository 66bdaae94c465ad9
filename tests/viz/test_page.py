"""The HTML page, in headless Chromium. Every test also fails on a console error or a network request."""

import os
import re
import shutil

import pytest
from helpers import ODD_NAMES, leaf, oddly_named, reference_step, required

import minigrad as mg


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("MINIGRAD_REQUIRE_PEERS"):
        pytest.skip("Chromium is not installed")
    assert program, "Chromium is not installed"
    with required("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a file at a laptop's size."""
    context, problems = browser.new_context(viewport={"width": 1280, "height": 720}, offline=True), []
    context.set_default_timeout(20_000)

    def visit(path):
        page = context.new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield visit
    context.close()
    assert problems == []


@pytest.fixture(scope="module")
def step_file(tmp_path_factory):
    step, _, *batch = reference_step("cpu", layers=3, batch=2)
    return mg.viz.graph(step, *batch).save(tmp_path_factory.mktemp("page") / "step.html")


def node(page, text):
    return page.locator(".node", has_text=text).first


def panel(page):
    return page.locator("#panel").inner_text()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_from_an_op_to_its_kernel_and_back(visit, step_file):
    page = visit(step_file)
    press(page, "0")
    node(page, "silu").click()
    assert all(x in panel(page) for x in ("model.blocks.0.mlp", "float32[2, 32, 192]", "F.silu(self.gate(x))"))
    assert 'return apply("silu_grad", g' in panel(page)
    page.locator("#panel button", has_text="+ silu, mul").first.click()  # in a closed box of another view
    assert page.locator("[aria-pressed=true]").inner_text() == "Fusion"
    assert "silu, mul" in page.locator(".selected").text_content()
    assert all(x in panel(page) for x in ("the matmul needs all of", "#pragma omp simd", "gate_out", "bound by"))
    assert "silu, mul, on each tile of `up.out`" in panel(page) and "No code is generated" not in panel(page)
    page.locator("#panel button", has_text="silu  model").click()
    assert page.locator("[aria-pressed=true]").inner_text() == "Forward" and 'apply("silu_grad"' in panel(page)
    press(page, "3", "0")
    node(page, "AdamW").click()
    page.locator("#panel button", has_text="AdamW").first.click()
    assert "AdamW" in page.locator(".selected").text_content() and "optimizer.step()" in panel(page)


def test_from_a_table_to_its_op(visit, step_file):
    page = visit(step_file)
    press(page, "3", "0")
    node(page, "T1").click()
    assert all(x in panel(page) for x in ("T1. fused rope", "runs once", "is the same in every run"))
    page.locator("#panel button", has_text="rope  model").click()
    assert "T1. fused rope" in panel(page) and "matmul in linear + rope" in panel(page)


def test_boxes_open_and_close(visit, step_file):
    page = visit(step_file)

    def count():
        return page.locator(".node").count()

    whole = count()
    press(page, "0")
    page.locator(".cluster", has_text="Attention").locator("text").first.dblclick()
    assert count() == whole - 3 and node(page, "qkv").count() == 0
    node(page, "mul").click()
    press(page, "c")
    assert count() == whole - 3 - 4
    node(page, re.compile("Attention")).click()
    page.get_by_text("Open this box").click()
    assert count() == whole - 4
    press(page, "r", "0")
    node(page, "cross_entropy").dblclick()
    assert count() > whole and "div" in page.locator("#paper").text_content()


def test_search(visit, step_file):
    page = visit(step_file)
    page.locator(".cluster", has_text="Attention").locator("text").first.dblclick()
    press(page, "/")
    page.keyboard.type("blocks.2 rope")  # in a repeat, in a closed box; and no letter acts as a key
    assert "1 match" in panel(page) and "Attention" in page.locator(".found").text_content()
    press(page, "Enter")
    assert "model.blocks.2.attention" in panel(page) and "rope" in page.locator(".selected").text_content()
    page.fill("#search", "nothing like it")
    assert "No matches" in panel(page)
    press(page, "Escape")
    assert page.input_value("#search") == "" and page.locator(".found, .selected").count() == 0


def test_pan_zoom_and_keys(visit, step_file):
    page = visit(step_file)
    start = node(page, "qkv").bounding_box()
    page.mouse.move(30, 300)
    page.mouse.down()
    page.mouse.move(90, 340, steps=3)
    page.mouse.up()
    press(page, "ArrowRight")
    moved = node(page, "qkv").bounding_box()
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((60 - 80, 40), abs=1)
    press(page, "+")
    assert node(page, "qkv").bounding_box()["width"] == pytest.approx(start["width"] * 1.25, rel=0.01)
    press(page, "0")
    paper, canvas = (page.locator(x).bounding_box() for x in ("#paper", "#canvas"))
    assert paper["y"] >= canvas["y"] and paper["height"] <= canvas["height"]
    press(page, "j")
    assert panel(page).startswith("ids")
    press(page, "k")
    assert panel(page).startswith("AdamW")
    node(page, "rope").focus()
    press(page, "Enter")
    assert panel(page).startswith("rope")
    assert page.evaluate(
        "document.documentElement.scrollWidth <= innerWidth && document.body.scrollHeight <= innerHeight"
    )


def test_light_and_dark(visit, step_file):
    def brightness():
        styles = "[getComputedStyle(document.body).backgroundColor, ...['text', 'path'].map(tag => "
        colours = page.evaluate(styles + "getComputedStyle(document.querySelector('.node ' + tag)).fill)]")
        return [sum(map(int, colour[4:-1].split(","))) > 384 for colour in colours]

    page = visit(step_file)
    assert brightness() == [True, False, True]
    page.emulate_media(color_scheme="dark")
    page.reload()
    assert brightness() == [False, True, False]
    press(page, "t")
    assert brightness() == [True, False, True]


def test_stepper(visit, tmp_path):
    a, b = leaf(2.0), leaf(-3.0)
    c = a * b
    d = c + a
    loss = c * d
    page = visit(mg.viz.graph(loss, view="backward").save(tmp_path / "a.html"))
    press(page, "n", "n")
    assert "backward of mul" in panel(page) and "grad = -4\npart 1 of 2" in panel(page)
    assert page.locator(".node.waiting").count() == 2 and not page.locator("text", has_text="grad = -10").is_visible()
    page.get_by_text("Step ▶").click()
    assert all(x in panel(page) for x in ("backward of add", "grad = -6", "lambda ctx, g: (g, g)"))
    assert page.locator("text", has_text="grad = -10").is_visible()
    assert "part 2 of 2, added to sum = -4\nnow sum = -10" in panel(page)
    assert "add" in page.locator(".selected").text_content() and page.inner_text("#progress") == "3 / 4"
    press(page, "p")
    page.get_by_text("Play", exact=True).click()
    page.get_by_text("4 / 4").wait_for()
    assert "now sum = 24" in panel(page) and page.inner_text("#play") == "Play"


def test_odd_names_stay_text(visit, tmp_path):
    page = visit(oddly_named().save(tmp_path / "a.html"))
    assert page.title().startswith("</script><b>") and page.locator("script").count() == 2
    texts = {text.replace("\xa0", " ").strip() for text in page.locator("#paper text").all_text_contents()}
    assert {*ODD_NAMES, *(f"module {name}" for name in ODD_NAMES)} <= texts
    for name in ODD_NAMES:
        page.fill("#search", name)
        assert f"module {name}" in panel(page)


def test_without_fusion_or_gradients(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("minigrad.viz.page.MAX_FUSED_NODES", 0)
    page = visit(mg.viz.graph(lambda x: x.exp().item(), mg.ones(1), view="fusion").save(tmp_path / "a.html"))
    press(page, "2", "n", " ", "j", "o", "c", "3")
    assert "No gradient flows" in page.inner_text("#facts") and "save that view by itself" in panel(page)
