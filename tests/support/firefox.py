"""Headless Firefox. geckodriver's own profile turns off its updates and telemetry."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".venv" / "tools" / "bin"  # where .ci/run installs the driver


@contextmanager
def firefox():
    webdriver = pytest.importorskip("selenium.webdriver")
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = shutil.which("geckodriver") or shutil.which("geckodriver", path=TOOLS)
    if not (program and driver):
        pytest.skip("needs Firefox and geckodriver")
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program, True
    options.add_argument("--headless")
    # Given the driver's path, Selenium downloads nothing and reports nothing.
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        yield browser


def set_viewport(browser, width, height):
    """A window cannot be as narrow as a phone."""
    size = {"width": width, "height": height}
    browser.browsing_context.set_viewport(context=browser.current_window_handle, viewport=size)
