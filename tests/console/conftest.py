import pytest

from .chromium import find_chromium, open_chromium


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        pytest.skip("needs Chromium: apt-get install chromium")
    with open_chromium() as browser:
        yield browser


@pytest.fixture
def javascript():
    return True


@pytest.fixture
def page(browser, javascript):
    """Any error in the browser fails the test, unless it has text that is in `page.expected`.

    Name it after `scene`, so that it closes while the console still answers.
    """
    errors = []
    with browser.new_context(java_script_enabled=javascript, ignore_https_errors=True) as context:
        context.on("console", lambda m: m.type == "error" and errors.append(m.text))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        page = context.new_page()
        page.expected = []
        yield page
    assert [error for error in errors if not any(text in error for text in page.expected)] == []
