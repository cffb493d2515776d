"""A browser for the agent: Chromium, through Playwright, under a network rule. Needs the `browser` extra."""

from gymwright.browser.tools import BrowserTools, Browsing

__all__ = ["BrowserTools", "Browsing"]
