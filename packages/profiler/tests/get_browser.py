"""Make sure that the test of the HTML report has a browser.

Where there is none and this runs as root with apt, as on a fresh CI machine, it installs Chromium.
"""

import os
import shutil
import subprocess
import sys

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
MISSING = "the report's test needs Chromium or Chrome on PATH, or its path in $CHROMIUM"


def find_browser():
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)


if __name__ == "__main__":
    if not find_browser() and shutil.which("apt-get") and os.geteuid() == 0:
        apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run([*apt, "update"], check=True, env=env)
        install = [*apt, "install", "-y", "--no-install-recommends", "chromium"]
        subprocess.run(install, check=True, env=env, stdout=subprocess.DEVNULL)
    if not find_browser():
        print(MISSING, file=sys.stderr)
