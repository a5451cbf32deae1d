"""Headless Chromium, which makes no requests of its own."""

import os
import shutil
from contextlib import contextmanager

import pytest

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@contextmanager
def chromium(profile):
    webdriver = pytest.importorskip("selenium.webdriver")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (program and (driver := shutil.which("chromedriver"))):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # as which it starts in no other way
    for flag in [*FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    # Given the driver's path, Selenium downloads nothing and reports nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def resize(browser, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def overflows(browser):
    return browser.execute_script(
        "const page = document.documentElement; return page.scrollWidth > page.clientWidth"
    )


def shown(browser, selector):
    """The text of each visible match."""
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])]"
        ".filter((one) => one.checkVisibility()).map((one) => one.innerText)",
        selector,
    )


def until(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(browser, 60, 0.03).until(lambda _: condition())
