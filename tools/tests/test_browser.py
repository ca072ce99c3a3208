import os

import pytest

import browser


def write_program(path, script=""):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on PATH, on a machine with no browser."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path / "downloads"))
    return tmp_path


@pytest.fixture
def downloads(monkeypatch):
    """The attempts to download Playwright's browser, each of which fails."""
    attempts = []
    monkeypatch.setattr(browser, "install_with_playwright", lambda: attempts.append("chromium"))
    return attempts


def test_a_browser_on_path_is_used_as_it_is(programs, downloads):
    write_program(programs / "google-chrome")
    assert browser.ensure_browser() == str(programs / "google-chrome")
    assert downloads == []


def test_root_installs_with_apt(programs, downloads, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    write_program(programs / "apt-get", f'[ "$2" = install ] && /bin/cp "$0" "{programs}/chromium"')
    assert browser.ensure_browser() == str(programs / "chromium")
    assert downloads == []


def test_other_users_try_a_download_and_learn_that_it_failed(programs, downloads, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    write_program(programs / "apt-get", f'/bin/cp "$0" "{programs}/chromium"')
    assert browser.ensure_browser() is None
    assert downloads == ["chromium"]
