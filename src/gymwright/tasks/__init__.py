"""Task folders in Harbor's format, as Gyms."""
