"""Real Firefox, driven by Mozilla's Marionette. Playwright can drive only its own build, which it has to download."""

import os
import shutil
import warnings
from contextlib import contextmanager
from unittest.mock import patch

from world import PATIENCE, needs

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "'telnetlib' is deprecated")  # Marionette imports it for Android emulators.
    from marionette_driver import By, Wait, errors, keys, marionette

ENTER = keys.Keys.ENTER

# Marionette's throwaway profile already turns off updates, telemetry, the captive portal check, safe browsing's
# downloads and remote settings. With no DNS and no proxy, whatever it has missed cannot find its server either.
PREFERENCES = {"network.dns.disabled": True, "network.proxy.type": 0}
# This makes Firefox refuse every address but a local one. A release build also needs it to turn off remote settings.
ENVIRONMENT = {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"}
# Marionette does not wait for a page that the Enter key has asked for, and a click before it is drawn can be lost.
IS_DRAWN = "return document.readyState === 'complete' && performance.getEntriesByType('paint').length > 0"


@contextmanager
def headless_firefox(folder):
    """Start Firefox with all of its files in the folder, and yield its one tab."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    needs(program, "firefox-esr is not installed")
    files = {"workspace": str(folder), "gecko_log": str(folder / "firefox.log")}
    with patch.dict(os.environ, ENVIRONMENT, HOME=str(folder)), warnings.catch_warnings():
        # While Marionette waits for Firefox to listen, it leaves the socket of each refused connection unclosed.
        warnings.filterwarnings("ignore", "unclosed <socket", ResourceWarning)
        driver = marionette.Marionette(app="fxdesktop", bin=program, port=0, headless=True, prefs=PREFERENCES, **files)
    try:
        driver.start_session()
        yield Tab(driver)
    finally:
        driver.cleanup()


class Tab:
    """What a person does on a page. Each action waits for its element, which it finds by the words on it."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, url):
        self.driver.navigate(url)

    def wait_for(self, text):
        self._on(f'//main[contains(normalize-space(), "{text}")]', lambda main: None)

    def click(self, words):
        self._on(_control(words), lambda control: control.click())

    def press(self, words):
        """Use the keyboard, which works at once. The buttons of a decision ignore the mouse for their first second."""
        self._on(_control(words), lambda control: control.send_keys(ENTER))

    def fill(self, label, text):
        self._on(_field(label), lambda field: (field.clear(), field.send_keys(text)))

    def value(self, label):
        return self._on(_field(label), lambda field: field.get_property("value"))

    def _on(self, xpath, action):
        not_yet = (
            errors.NoSuchElementException,
            errors.StaleElementException,
            errors.ElementClickInterceptedException,
            errors.ElementNotInteractableException,
        )

        def attempt(driver):
            element = driver.find_element(By.XPATH, xpath)
            # The list keeps an action that returns nothing from being repeated.
            return driver.execute_script(IS_DRAWN) and [action(element)]

        try:
            return Wait(self.driver, PATIENCE, interval=0.02, ignored_exceptions=not_yet).until(attempt)[0]
        except errors.TimeoutException as timeout:
            shown = self.driver.find_element(By.TAG_NAME, "body").text
            raise AssertionError(f"Gave up on {xpath}. The page says:\n{shown}") from timeout


def _control(words):
    """A control is known by all of its words, by the bold ones that lead it, or by its label for screen readers."""
    clickable = "self::a or self::button or self::summary or self::label or self::option"
    return f'//*[{clickable}][normalize-space()="{words}" or b="{words}"] | //*[@aria-label="{words}"]'


def _field(label):
    found = f'//label[contains(., "{label}")]'
    return f"{found}/input | //textarea[@id={found}/@for]"
