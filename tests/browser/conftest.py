import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import unavailable

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="session")
def browser():
    names = (os.environ.get("MLCKIT_CHROMIUM", "chromium"), "chromium-browser")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        unavailable("Chromium is not on PATH. Install it, or set MLCKIT_CHROMIUM.")
    try:
        from playwright.sync_api import expect, sync_playwright
    except ImportError:
        unavailable("Playwright is not installed. Install mlckit[dev].")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def page(browser, tmp_path):
    context = browser.new_context(viewport={"width": 1300, "height": 1100})
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.errors = errors
    yield page
    page.screenshot(path=tmp_path / "last.png")  # for whoever has to read a failure
    context.close()


@dataclass
class Lab:
    folder: Path
    url: str
    token: str
    data_folder: Path  # where Jupyter keeps the signatures of trusted notebooks

    def open(self, page, name):
        page.goto(f"{self.url}lab/workspaces/{Path(name).stem}/tree/{name}?token={self.token}")
        page.locator(".jp-Notebook .jp-Cell").first.wait_for(timeout=120_000)

    def stop_kernels(self, page):
        headers = {"Authorization": f"token {self.token}"}
        for session in page.request.get(f"{self.url}api/sessions", headers=headers).json():
            page.request.delete(f"{self.url}api/sessions/{session['id']}", headers=headers)


def server_info(folder):
    """None until the server has finished writing its address and token."""
    try:
        return json.loads(next(folder.glob("jpserver-*.json")).read_text())
    except (StopIteration, ValueError):
        return None


@pytest.fixture(scope="session")
def lab(browser, tmp_path_factory):
    """JupyterLab, started by the real `mlckit lab`, with settings of its own."""
    home = tmp_path_factory.mktemp("jupyter")
    places = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    offline += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    # Its theme follows the page's colour scheme, so one test's choice does not reach the next.
    settings = home / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (home / "DATA").mkdir()  # tests sign notebooks there, perhaps before the server has made it
    (settings / "themes.jupyterlab-settings").write_text('{"adaptive-theme": true}')
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "mlckit", "lab", home / "course", "--no-browser", *offline]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | places, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not (info := server_info(home / "RUNTIME")):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield Lab(home / "course", info["url"], info["token"], home / "DATA")
    finally:
        server.terminate()
        server.wait(60)
