import shutil

import pytest

import milepost as mp


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Any error in it, or any breach of its policy, fails the test."""
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error.stack))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        yield page
        assert page.errors == []


@pytest.fixture
def show(page, tmp_path):
    return lambda *runs: page.goto(f"file://{mp.write_report(runs, tmp_path / 'report.html')}")
