"""Headless Chromium and Firefox, which reach nothing but this machine."""

import os
import platform
import shutil
from contextlib import contextmanager, suppress

import pytest
from selenium import webdriver
from selenium.common import WebDriverException

from tests.support.missing import missing

WINDOW = {"width": 1200, "height": 800}

_CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--window-size={width},{height}".format(**WINDOW),
    "--force-prefers-reduced-motion",  # an animation that is drawn in software keeps a core busy
    # Processes take long to start.
    "--disable-site-isolation-trials",
    "--disable-features=BackForwardCache,RenderDocument,ProactivelySwapBrowsingInstance",
    "--enable-features=NetworkServiceInProcess2",
    # Chromium would otherwise call its maker.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FIREFOX_PREFERENCES = {
    # And so would Firefox.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "datareporting.healthreport.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    # A process for each site, and a spare one, take long to start.
    "fission.autostart": False,
    "dom.ipc.processCount": 1,
    "dom.ipc.processPrelaunch.enabled": False,
    "devtools.jsonview.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "ui.prefersReducedMotion": 1,
    "ui.caretBlinkTime": 0,
    "browser.cache.disk.enable": False,
    "places.history.enabled": False,
    "extensions.webextensions.remote": False,
    "toolkit.storage.synchronous": 0,
}


def _program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    return path or missing(f"the page's tests need {' or '.join(names)} on the PATH")


class Chromium(webdriver.Chrome):
    def __init__(self, downloads):
        self._downloads = downloads
        options = webdriver.ChromeOptions()
        options.binary_location = _program("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
        for flag in _CHROMIUM_FLAGS + (["--no-sandbox"] if os.geteuid() == 0 else []):
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        super().__init__(options, webdriver.ChromeService(_program("chromedriver")))

    def quit(self):
        """The driver ends only Debian's starting script, which would leave the headless shell running."""
        with suppress(WebDriverException):  # the browser may be gone before it answers
            self.execute_cdp_cmd("Browser.close", {})
        super().quit()

    @property
    def downloads(self):
        """The folder. It is named each time, since the driver names another one when it opens a tab."""
        self.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(self._downloads)})
        return self._downloads

    def faults(self):
        """Uncaught errors and breaches of the security policy since the last call. An error status is neither."""
        return [entry["message"] for entry in self.get_log("browser") if entry["source"] != "network"]

    @contextmanager
    def screen(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < height}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        try:
            yield
        finally:
            self.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


class Firefox(webdriver.Firefox):
    def __init__(self, downloads):
        if platform.machine() != "x86_64" and not shutil.which("geckodriver"):
            pytest.skip("there is no geckodriver on the PATH, and CI installs one only on x86-64")
        self.downloads = downloads
        options = webdriver.FirefoxOptions()
        options.binary_location = _program("firefox-esr", "firefox")
        for flag in ("--headless", *(f"--{side}={pixels}" for side, pixels in WINDOW.items())):
            options.add_argument(flag)
        for name, value in (_FIREFOX_PREFERENCES | {"browser.download.dir": str(downloads)}).items():
            options.set_preference(name, value)
        options.enable_bidi = True
        options.unhandled_prompt_behavior = "ignore"
        super().__init__(options, webdriver.FirefoxService(_program("geckodriver")))
        self._faults = []
        self.script.add_javascript_error_handler(lambda entry: self._faults.append(entry.text))

    def execute_script(self, script, *arguments):
        """Its scripts run in a sandbox, where `import` would give second copies of the page's modules."""
        if "import(" in script:
            lend = "window.load = (path) => import(new URL(path, location))"
            self.script.evaluate(expression=lend, target={"context": self.current_window_handle}, await_promise=False)
        return super().execute_script(script.replace("import(", "window.load("), *arguments)

    def faults(self):
        found, self._faults = self._faults, []
        return found

    @contextmanager
    def screen(self, width, height):
        tab = self.current_window_handle
        self.browsing_context.set_viewport(context=tab, viewport={"width": width, "height": height})
        try:
            yield
        finally:
            self.browsing_context.set_viewport(context=tab, viewport=WINDOW)


BROWSERS = {"chromium": Chromium, "firefox": Firefox}
