"""A mouse that clicks on a place, as a person does. Playwright's own `click` follows a button wherever it goes."""


def aim_at(button):
    """Move the pointer onto a button, once it takes clicks."""
    before = button.page.evaluate("scrollY")
    button.click(trial=True)
    button.page.evaluate("y => scrollTo(0, y)", before)  # While it waits for the button, Playwright scrolls about.
    button.hover()


def press(page, count=1):
    """Click where the pointer is. The second click of a double click has a `count` of 2."""
    page.mouse.down(click_count=count)
    page.mouse.up(click_count=count)


def stop_animations(page):
    """Stop the clock of CSS animations, so that a busy machine cannot make a quick click come late."""
    session = page.context.new_cdp_session(page)
    session.send("Animation.setPlaybackRate", {"playbackRate": 0})
    return lambda: session.send("Animation.setPlaybackRate", {"playbackRate": 1})
