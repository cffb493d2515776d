"""A run in the forms that other tools read."""

from gymwright.runs.export.writing import FORMS, export

__all__ = ["FORMS", "export"]
