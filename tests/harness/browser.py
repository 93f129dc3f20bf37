"""A headless Firefox for local files, from the environment that runs the tests."""

import os
import sys
from pathlib import Path

PREFIX = Path(sys.prefix)
# Nothing but the page runs: no updates, telemetry or other traffic.
PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
}


def start_firefox(width=1500, height=1000):
    from selenium import webdriver  # A host that runs only the GPU tests need not have it.

    options = webdriver.FirefoxOptions()
    options.binary_location = str(PREFIX / "bin" / "FirefoxApp" / "firefox")
    options.add_argument("-headless")
    for name, value in PREFERENCES.items():
        options.set_preference(name, value)
    environment = os.environ | {
        "LD_LIBRARY_PATH": f"{PREFIX / 'bin' / 'FirefoxApp'}:{PREFIX / 'lib'}",
        "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1",
        "MOZ_CRASHREPORTER_DISABLE": "1",
    }
    # Given a driver, Selenium downloads none.
    service = webdriver.FirefoxService(str(PREFIX / "bin" / "geckodriver"), env=environment)
    firefox = webdriver.Firefox(options, service)
    firefox.set_window_size(width, height)
    return firefox


def click(firefox, element):
    """With the pointer, where it is now. WebDriver's own click scrolls a part of a drawing away."""
    from selenium import webdriver

    webdriver.ActionChains(firefox, duration=0).click(element).perform()
