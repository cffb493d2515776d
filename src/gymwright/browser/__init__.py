"""A browser for the agent: Chromium, through Playwright, under a network rule. Needs the `browser` extra."""

from gymwright.browser.tools import BrowserTools, Browsing
from gymwright.core.errors import require_extra

require_extra("browser", "playwright")  # now, and not in every episode's set-up

__all__ = ["BrowserTools", "Browsing"]
