"""The projects to repair, as they are without their bugs."""
