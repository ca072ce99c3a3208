"""Finds the Chromium that tests of HTML pages need. Run as a script, it installs one if it can."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

COMMAND_NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")


def find_browser() -> str | None:
    """Return the path of a Chromium on PATH, else of Playwright's own, else None."""
    for name in COMMAND_NAMES:
        if path := shutil.which(name):
            return path
    with sync_playwright() as playwright:
        path = playwright.chromium.executable_path
    # Playwright says where its browser would be, whether or not it was ever downloaded.
    if Path(path).exists():
        return path
    return None


def install_with_apt() -> None:
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    subprocess.run(["apt-get", "-qq", "update"], env=env)
    install = ["apt-get", "-qq", "install", "--yes", "--no-install-recommends", "chromium"]
    subprocess.run(install, env=env, stdout=subprocess.DEVNULL)


def install_with_playwright() -> None:
    subprocess.run([sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"])


def ensure_browser() -> str | None:
    """Return a browser's path, installing one first if there is none. None if that fails too."""
    installers = [install_with_playwright]
    # Root is usually in a bare container. It lacks the system libraries that Playwright's build
    # needs, and apt brings them along.
    if shutil.which("apt-get") and os.geteuid() == 0:
        installers.insert(0, install_with_apt)
    for install in installers:
        if path := find_browser():
            return path
        print(f"No Chromium was found; trying {install.__name__}.", flush=True)
        install()
    return find_browser()


if __name__ == "__main__":
    # Failing here would keep every other test from running, so only those that need it fail.
    if ensure_browser() is None:
        print("Chromium could not be installed. The tests that need it will fail.")
